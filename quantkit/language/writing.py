"""Lets a decoder write: a continuation of a prompt, or text to calibrate itself with."""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder
from quantkit.language.text_format import TextFormat
from quantkit.progress import progress_bar
from quantkit.results.comparison import Continuation
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner

_PROMPTS = ("The capital of France is", "Once upon a time, there was", "To make a cup of tea, first")
_QUESTIONS = ("What is the capital of France?", "Tell me a short story.", "How do I make a cup of tea?")
# Enough for a sentence or two, which show whether the model still makes sense.
_ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Writer:
    """A decoder's file, which it calls token by token."""

    decoder: Decoder
    program: Program
    pad: int | None = None

    def write(self, runner: Runner, prompt: Array, count: int, seed: list[int] | None = None) -> tuple[Array, float]:
        """The next tokens, and the seconds that each took. With a seed they are drawn; without, the likeliest."""
        decoder = self.decoder
        calls = (*decoder.prefill(prompt[:-1], self.pad), *decoder.steps(prompt[-1:], len(prompt) - 1))
        steps = decoder.steps(np.zeros(count, np.int64), len(prompt))
        request = {
            "prompt": Sample(calls).message,
            "steps": [(call.entry, list(call.inputs)) for call in steps],
            "tokens": decoder.decode.tokens,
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


def answers(
    runner: Runner, float_writer: Writer | None, writer: Writer, text: TextFormat, openings: Sequence[Array]
) -> dict[str, Any]:
    """What both models write, how long that stays the same and how fast they are, as fields of a Comparison.

    They answer a few prompts of quantkit's own, and go on from the `openings`.
    """
    asked = _own_prompts(text, writer.decoder)
    prompts = [*asked.values(), *openings]
    written, seconds = _answered(runner, writer, prompts, text)
    expected, float_seconds = _answered(runner, float_writer, prompts, text) if float_writer else ([], 0.0)
    texts, float_texts = (list(map(partial(_words, text), asked.values(), side)) for side in (written, expected))
    return {
        "float_tokens_per_second": 1 / float_seconds if float_seconds else None,
        "quantized_tokens_per_second": 1 / seconds,
        "float_latency_ms": 1000 * float_seconds,
        "quantized_latency_ms": 1000 * seconds,
        "continuations": tuple(map(Continuation, asked, float_texts or itertools.repeat(None), texts)),
        "same_tokens": float(np.mean(list(map(_common_length, expected, written)))) if expected else None,
        "answer_tokens": float(np.mean(list(map(len, expected)))) if expected else None,
    }


def _own_prompts(text: TextFormat, decoder: Decoder) -> dict[str, Array]:
    """Their tokens by their words. A model with a chat template is asked, and any other goes on with a sentence."""
    if text.tokenizer is None:
        return {}
    spelled = {words: words for words in _PROMPTS}
    if text.has_template:
        # A template that takes no plain question is no reason to lose a model that was fitted to other text.
        with contextlib.suppress(QuantkitError):
            spelled = {words: text.conversation([("user", words)], asks=True) for words in _QUESTIONS}
    found = {words: np.array([*text.start, *text.tokenizer.encode(whole)]) for words, whole in spelled.items()}
    # Token ids may have come with a tokenizer that the model's table does not cover.
    return found if all(len(ids) and ids.max() < decoder.vocabulary for ids in found.values()) else {}


def _answered(runner: Runner, writer: Writer, prompts: list[Array], text: TextFormat) -> tuple[list[list[int]], float]:
    """The tokens after each prompt, up to the end of the answer, and the seconds for a token."""
    found = []
    seconds = []
    for prompt in prompts:
        prompt = prompt[: writer.decoder.context - 1]
        written, spent = writer.write(runner, prompt, min(_ANSWER_TOKENS, writer.decoder.context - len(prompt)))
        seconds.append(spent)
        tokens = written.tolist()
        ends = (
            end for end in range(1, len(tokens)) for stop in text.stops if tuple(tokens[:end][-len(stop) :]) == stop
        )
        found.append(tokens[: next(ends, None)])
    return found, min(seconds)


def _words(text: TextFormat, prompt: Array, tokens: list[int]) -> str:
    """Decoded alone, the first token would lose the space before it."""
    assert text.tokenizer
    before = prompt.tolist()
    return text.tokenizer.decode([*before, *tokens]).removeprefix(text.tokenizer.decode(before))


def _common_length(first: list[int], second: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
