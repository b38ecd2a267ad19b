"""Lets a decoder write: a continuation of a prompt, or text to calibrate itself with."""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array
from quantkit.language.decoder import Decoder
from quantkit.progress import progress_bar
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample


@dataclass(frozen=True)
class Writer:
    """A decoder's file, ready to be called."""

    decoder: Decoder
    program: Program

    def write(self, runner: Runner, prompt: Array, count: int, seed: list[int] | None = None) -> tuple[Array, float]:
        """The next tokens, and the seconds that each took. With a seed they are drawn; without, the likeliest."""
        decoder = self.decoder
        calls = (*decoder.prefill(prompt[:-1]), *decoder.steps(prompt[-1:], len(prompt) - 1))
        steps = decoder.steps(np.zeros(count, np.int64), len(prompt))
        request = {
            "prompt": Sample(calls).message,
            "steps": [(call.entry, list(call.inputs)) for call in steps],
            "tokens": decoder.decode.tokens,
            "logits": decoder.logits,
            "seed": seed,
        }
        answer = runner.ask("generate", [self.program], request)
        return np.array(answer["tokens"], np.int64), answer["seconds"]


def own_text(writer: Writer, runner: Runner, start: tuple[int, ...], shape: tuple[int, int], seed: int) -> Array:
    """[window, token], drawn from the model itself (LLM-QAT: Liu et al., 2023).

    Each window opens with a random token, so that they are about different things.
    """
    count, length = shape
    openers = np.random.default_rng(seed).integers(0, writer.decoder.vocabulary, count)

    def window(number: int) -> Array:
        prompt = np.array([*start, openers[number]])
        written, _ = writer.write(runner, prompt, length - len(prompt), [seed, number])
        return np.concatenate([prompt, written])

    windows = []
    with progress_bar("Writing calibration text", count, runner.progress, "windows") as advance:
        for tokens in runner.map(window, range(count)):
            windows.append(tokens)
            advance(1)
    return np.stack(windows)
