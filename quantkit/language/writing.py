"""Lets a decoder write: a continuation of a prompt, or text to calibrate itself with."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.data.tokenizer import Tokenizer
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder
from quantkit.progress import progress_bar
from quantkit.results.comparison import Continuation
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner

_PROMPTS = ("The capital of France is", "Once upon a time, there was", "To make a cup of tea, first")
# Enough for a phrase that shows whether the model still makes sense.
_CONTINUATION_TOKENS = 16


@dataclass(frozen=True)
class Writer:
    """A decoder's file, which it calls token by token."""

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
        answer = runner.ask("generate", [replace(self.program, entries=decoder.entries)], request)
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


def speeds(
    runner: Runner, float_writer: Writer | None, writer: Writer, tokenizer: Tokenizer | None, opening: Array
) -> dict[str, Any]:
    """How fast both models write and what, as fields of a Comparison. Without words, `opening` still times them."""
    # Token ids may have come with a tokenizer that the model's table does not cover.
    words = [tokenizer.encode(prompt) for prompt in _PROMPTS] if tokenizer else []
    if tokenizer and all(ids and max(ids) < writer.decoder.vocabulary for ids in words):
        prompts = [np.array([*tokenizer.start, *ids]) for ids in words]
    else:
        tokenizer = None
        prompts = [opening]
    texts, seconds = _continued(runner, writer, prompts, tokenizer)
    float_texts, float_seconds = _continued(runner, float_writer, prompts, tokenizer) if float_writer else ([], 0.0)
    return {
        "float_tokens_per_second": 1 / float_seconds if float_seconds else None,
        "quantized_tokens_per_second": 1 / seconds,
        "float_latency_ms": 1000 * float_seconds,
        "quantized_latency_ms": 1000 * seconds,
        "continuations": tuple(map(Continuation, _PROMPTS, float_texts or itertools.repeat(None), texts)),
    }


def _continued(
    runner: Runner, writer: Writer, prompts: list[Array], tokenizer: Tokenizer | None
) -> tuple[list[str], float]:
    """The text after each prompt, and the seconds for a token."""
    texts = []
    seconds = []
    for prompt in prompts:
        prompt = prompt[: writer.decoder.context - 1]
        written, spent = writer.write(runner, prompt, min(_CONTINUATION_TOKENS, writer.decoder.context - len(prompt)))
        seconds.append(spent)
        if tokenizer:
            # Decoded alone, the first token would lose the space before it.
            whole = tokenizer.decode([*prompt.tolist(), *written.tolist()])
            texts.append(whole.removeprefix(tokenizer.decode(prompt.tolist())))
    return texts, min(seconds)
