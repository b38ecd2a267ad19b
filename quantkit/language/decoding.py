"""Sets a decoder up for a verb: with windows of text to fit to, or with the calls that compare two files."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.data.documents import read_documents
from quantkit.data.store import Kept, Subset
from quantkit.data.tokenizer import Tokenizer, load_tokenizer
from quantkit.errors import QuantkitError
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.language.corpus import SHORTEST_WINDOW, WINDOW_TOKENS, windows_of
from quantkit.language.decoder import Decoder, find_decoder
from quantkit.language.vectorize import NotVectorizable
from quantkit.language.window import export_judged, judged_positions, only_window, with_window
from quantkit.language.writing import Writer, own_text
from quantkit.plan.advice import Adviser
from quantkit.plan.requests import quantizes_activations
from quantkit.recipe import Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Call, Sample
from quantkit.targets.catalog import target_of

_log = logging.getLogger(__name__)

# Candidates differ by tens of percent in KL, which this many windows of the same text tell apart.
HELD_WINDOWS = 4
# Time grows in proportion, and 48 windows give the widest layers several rows for each input.
_WINDOWS = {"fast": HELD_WINDOWS, "balanced": HELD_WINDOWS + 48, "best": HELD_WINDOWS + 128}
# Writing a window takes ten times as long as fitting to it.
_OWN_WINDOWS = HELD_WINDOWS + 20
# `compare` decodes token by token, so it takes few steps from each of several windows.
COMPARED_WINDOWS = 8
_COMPARED_STEPS = 64
# A diagnosis runs the model once for each layer.
_DIAGNOSED_WINDOWS = 2


@dataclass(frozen=True)
class Decoding:
    """A float decoder with its text."""

    source: Source
    original: Model
    decoder: Decoder
    tokenizer: Tokenizer | None
    windows: Array
    """[window, token]"""
    warnings: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        return self.windows.shape[1]

    def driven(self, program: Program) -> Program:
        """The source's program, with the caches left to the worker."""
        return replace(program, entries=self.decoder.entries)

    def samples(self) -> Iterator[Sample]:
        """Each window as the runtime would read it: its first half by prefill, and then token by token."""
        for number, tokens in enumerate(self.windows):
            yield replace(self.sample(tokens, _COMPARED_STEPS), name=f"window {number + 1}")

    def sample(self, tokens: Array, steps: int) -> Sample:
        """Its label is the token that follows each step."""
        start = judged_positions(self.decoder, self.length).start
        end = min(start + steps, self.length - 1)
        calls = (*self.decoder.prefill(tokens[:start]), *self.decoder.steps(tokens[start:end], start))
        return Sample(calls, label=tokens[start + 1 : end + 1])

    def kept(self, seed: int) -> Subset:
        """Samples for the window signature, shuffled so that the first few come from all over the text."""
        order = np.random.default_rng(seed).permutation(len(self.windows))
        return Subset([Kept(self.window_sample(self.windows[number])) for number in order])

    def unseen(self, data: Any, count: int, seed: int) -> Subset:
        """Up to so many samples for the window signature, from this text, that are not among its own."""
        documents = read_documents(data)
        if documents is None:
            raise QuantkitError("The validation samples must be text or token ids, as the calibration samples are.")
        windows = windows_of(documents, self.decoder, self.tokenizer, count + len(self.windows), seed, self.length)
        seen = {tokens.tobytes() for tokens in self.windows}
        fresh = [tokens for tokens in windows if tokens.tobytes() not in seen]
        return replace(self, windows=np.array(fresh)).kept(seed)[:count]

    def window_sample(self, tokens: Array) -> Sample:
        """The same tokens for the window signature."""
        port = self.decoder.entries[self.decoder.decode.entry].inputs[self.decoder.decode.tokens]
        return Sample((Call(0, (tokens[None].astype(port.dtype),)),))

    def with_window(self, model: Model) -> Model:
        try:
            return with_window(model, self.decoder, self.length)
        except NotVectorizable as error:
            raise QuantkitError(
                f"{self.source.title} cannot be fitted to text, because {error}. Quantize it with no samples at the "
                "default effort; `quantkit compare` can still measure the result on text."
            ) from error

    def to_diagnose(self, other: Model) -> tuple[Model, Model, Subset]:
        """The windows of the float model and of another file's, and a few samples for them."""
        decoder = find_decoder(other)
        assert decoder is not None
        windows = (self.with_window(self.original), replace(self, decoder=decoder).with_window(other))
        return only_window(windows[0]), only_window(windows[1]), self.kept(0)[:_DIAGNOSED_WINDOWS]

    def window_program(self, model: Model, runner: Runner) -> Program:
        """The float model's window, as the reference for candidates.

        For XNNPACK, each worker would write a packed copy of every weight. The slower builtin kernels need none.
        """
        return replace(export_judged(model, runner, self.source.title), xnnpack=False)


def decoding_for(source: Source, original: Model, data: Any, count: int | None, seed: int) -> Decoding | None:
    """None unless the model is a decoder and the data is text or token ids. `count` is in windows."""
    decoder = find_decoder(original)
    documents = read_documents(data) if decoder else None
    if decoder is None or documents is None:
        return None
    if count is not None and count < 0:
        raise QuantkitError(f"samples must be a count, or 0 for all, not {count}.")
    _check_context(source, decoder)
    _log.info("%s is a decoder with %d tokens of context.", source.title, decoder.context)
    needs_words = any(isinstance(document.content, str) for document in documents)
    tokenizer = _tokenizer(source, needs_words)
    windows = windows_of(documents, decoder, tokenizer, COMPARED_WINDOWS if count is None else count, seed)
    return Decoding(source, original, decoder, tokenizer, windows)


def decoding_to_fit(
    source: Source, original: Model, data: Any, recipe: Recipe, runner: Runner, has_statistics: bool = False
) -> Decoding | None:
    """With no data, at the best effort, the float model writes the text."""
    decoder = find_decoder(original)
    if decoder is None:
        return None
    if quantizes_activations(recipe):
        # Samples that spell out every input, caches included, and their statistics are used as for any model.
        if has_statistics if data is None else read_documents(data) is None:
            return None
        raise _static_refusal(source, recipe)
    if data is not None:
        count = _WINDOWS[recipe.effort] if recipe.samples is None else recipe.samples
        return decoding_for(source, original, data, count, recipe.seed)
    if recipe.effort != "best":
        return None
    _check_context(source, decoder)
    tokenizer = _tokenizer(source, needed=False)
    shape = (recipe.samples or _OWN_WINDOWS, min(WINDOW_TOKENS, decoder.context))
    _log.info("There are no samples, so the float model writes %d windows of %d tokens.", *shape)
    writer = source_writer(source, original, decoder, runner)
    windows = own_text(writer, runner, tokenizer.start if tokenizer else (), shape, recipe.seed)
    note = "There were no samples, so the model was fitted to, and checked on, text that the float model wrote."
    return Decoding(source, original, decoder, tokenizer, windows, (note,))


def _check_context(source: Source, decoder: Decoder) -> None:
    if decoder.has_dynamic_context:
        fault = "its caches have a dynamic length"
    elif decoder.context < SHORTEST_WINDOW:
        fault = f"its caches hold only {decoder.context} token(s), and it takes {SHORTEST_WINDOW}"
    else:
        return
    raise QuantkitError(
        f"{source.title} cannot be run on text, since {fault}. Export it with a fixed length of some hundred tokens. "
        "As it is, it can be quantized with no samples at the default effort."
    )


def is_text_for_decoder(model: Model, data: Any) -> bool:
    return find_decoder(model) is not None and read_documents(data) is not None


def refuse_calibration(source: Source, original: Model, data: Any) -> None:
    """Statistics serve only the static schemes."""
    if is_text_for_decoder(original, data):
        raise _static_refusal(source, Recipe())


def _static_refusal(source: Source, recipe: Recipe) -> QuantkitError:
    dynamic = {"scheme": "dynamic", "integer_only": False, "io": None, "input_range": None}
    adviser = Adviser(recipe)
    # Micro has no dynamic kernels, so there the target must change too.
    advice = adviser.advice(dynamic) if target_of(recipe).runtime != "micro" else ""
    return QuantkitError(
        f"{source.title} is a language model's decoder, and quantkit cannot calibrate fixed scales for its activations "
        "on text. Dynamic layers scale each token's activations as they run, and need no calibration."
        + (advice or adviser.advice(dynamic | {"target": "litert"}))
    )


def _tokenizer(source: Source, needed: bool) -> Tokenizer | None:
    """Token ids need no tokenizer, and so none of the optional packages."""
    try:
        return load_tokenizer(source.tokenizer) if source.tokenizer else None
    except QuantkitError as error:
        if needed or not isinstance(error.__cause__, ImportError):
            raise
        return None


def source_writer(source: Source, original: Model, decoder: Decoder, runner: Runner) -> Writer:
    """The user's own float file."""
    return Writer(decoder, replace(source_program(source, original, runner), entries=decoder.entries))


def window_tokens(sample: Sample) -> Array:
    """The tokens of a sample for the window."""
    return np.asarray(sample.calls[0].inputs[0]).reshape(-1)
