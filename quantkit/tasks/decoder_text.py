"""The text of a decoder's task, as windows of tokens and as the samples that are made of those."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.data.documents import Document, read_documents
from quantkit.data.splits import ASIDE_SHARE, SearchSplits, Splits, with_check
from quantkit.data.store import Kept, Subset
from quantkit.data.tokenizer import Tokenizer, load_tokenizer
from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.evaluation.judges.next_token import LONG_WINDOW
from quantkit.formats.source import Source
from quantkit.kernels import Array
from quantkit.kernels.intervals import MIN_SAMPLES_TO_TELL
from quantkit.language.corpus import long_window, window_length, windows_of
from quantkit.language.decoder import Decoder
from quantkit.language.text_format import TextFormat
from quantkit.language.window import stepwise_sample, window_sample
from quantkit.plan.requests import needs_ranges
from quantkit.recipe import Recipe
from quantkit.runtime.program import Sample
from quantkit.tasks.task import SearchNeeds

_log = logging.getLogger(__name__)

# Candidates differ by tens of percent in KL, which this many windows of the same text tell apart. As many others
# give the figures.
_HELD_WINDOWS = 4
# Time grows in proportion, and 48 windows give the widest layers several rows for each input.
_FITTED_WINDOWS = {"fast": 0, "balanced": 48, "best": 128}
# Writing a window takes ten times as long as fitting to it.
_OWN_WINDOWS = 18
# `compare` decodes token by token, so it takes few steps from each of several windows.
COMPARED_WINDOWS = 8
_COMPARED_STEPS = 64
# One in this many of those is as long as the caches, up to a length that takes minutes to prefill.
_LONG_SHARE = 4
_MAX_LONG_TOKENS = 4096
# With no text, random tokens show whether a rotation is right and whether it helps.
_RANDOM_WINDOWS, _RANDOM_TOKENS = 4, 64
_OWN_TEXT = "There were no samples, so the model was fitted to, and checked on, text that the float model wrote."
_NO_TEMPLATE = "The model has no chat template, so the conversations were read as plain text. Give its bundle."


def writes_own_text(recipe: Recipe) -> bool:
    """Whether the float model does, if it is given none."""
    return needs_ranges(recipe) or recipe.effort == "best"


@dataclass(frozen=True)
class DecoderText:
    source: Source
    decoder: Decoder
    recipe: Recipe
    fits: bool
    documents: list[Document] | None
    write: Callable[[tuple[int, int]], Array]
    """Lets the float model write so many windows of so many tokens."""

    @property
    def is_random(self) -> bool:
        """If so, there is nothing to fit to."""
        return self.documents is None and not writes_own_text(self.recipe)

    @cached_property
    def format(self) -> TextFormat:
        return TextFormat(None if self.is_random else self._tokenizer(), self.source.language)

    def _tokenizer(self) -> Tokenizer | None:
        """Token ids need no tokenizer, and so none of the optional packages."""
        try:
            return load_tokenizer(self.source.tokenizer) if self.source.tokenizer else None
        except QuantkitError as error:
            has_words = any(isinstance(document.content, str) for document in self.documents or ())
            if has_words or not isinstance(error.__cause__, ImportError):
                raise
            return None

    @property
    def _chooses_nothing(self) -> bool:
        """With no fit and no fixed scales, all the windows can give the figures."""
        return self.recipe.effort == "fast" and not needs_ranges(self.recipe)

    @cached_property
    def windows(self) -> Array:
        """[window, token]"""
        recipe = self.recipe
        length = window_length(self.decoder)
        if self.is_random:
            shape = (_RANDOM_WINDOWS, min(length, _RANDOM_TOKENS))
            return np.random.default_rng(recipe.seed).integers(0, self.decoder.vocabulary, shape)
        if self.documents is None:
            shape = (recipe.samples or 2 * _HELD_WINDOWS + _OWN_WINDOWS, length)
            _log.info("There are no samples, so the float model writes %d windows of %d tokens.", *shape)
            return self.write(shape)
        fitted = _HELD_WINDOWS if self._chooses_nothing else 2 * _HELD_WINDOWS + _FITTED_WINDOWS[recipe.effort]
        usual = fitted if self.fits else COMPARED_WINDOWS
        count = usual if recipe.samples is None else recipe.samples
        return windows_of(self.documents, self.decoder, self.format, count, recipe.seed)

    @property
    def warnings(self) -> tuple[Notice, ...]:
        if self.documents is None:
            return () if self.is_random else (Notice(Kind.SAMPLES, _OWN_TEXT),)
        is_untemplated = not self.format.has_template and any(document.turns for document in self.documents)
        return (Notice(Kind.SAMPLES, _NO_TEMPLATE),) if is_untemplated else ()

    def splits(self, search: SearchNeeds | None) -> Splits:
        """Their samples are for the window."""
        kept = self.shuffled(self.windows)
        if self.is_random:
            return Splits(made_up=kept)
        aside = min(len(kept) // ASIDE_SHARE, _HELD_WINDOWS)
        splits = replace(
            Splits(held=kept)
            if self._chooses_nothing
            else Splits.of(kept, {0: aside}, self.recipe.effort, _HELD_WINDOWS),
            tuning=SearchSplits(limit=self.recipe.samples),
            read=len(kept),
            held_out=bool(aside) or not needs_ranges(self.recipe),
        )
        if search is None:
            return splits
        is_validation = search.validation is not None
        documents = read_documents(search.validation) if is_validation else self.documents
        if documents is None:
            raise QuantkitError("The validation samples must be text or token ids, as the calibration samples are.")
        return with_check(splits, splits.held, len(splits.held), self._unseen(documents), is_validation)

    def _unseen(self, documents: list[Document]) -> Subset:
        """Enough windows for a final check, none of which is among those that are fitted to or searched with."""
        count, length = self.windows.shape
        windows = windows_of(
            documents, self.decoder, self.format, MIN_SAMPLES_TO_TELL + count, self.recipe.seed, length
        )
        seen = {tokens.tobytes() for tokens in self.windows}
        fresh = np.array([tokens for tokens in windows if tokens.tobytes() not in seen])
        return self.shuffled(fresh)[:MIN_SAMPLES_TO_TELL]

    def shuffled(self, windows: Array) -> Subset:
        """So that the first few come from all over the text."""
        order = np.random.default_rng(self.recipe.seed).permutation(len(windows))
        return Subset([Kept(window_sample(self.decoder, windows[number])) for number in order])

    @property
    def long_tokens(self) -> int | None:
        """The length of a long window. None if the usual ones fill the caches."""
        length = min(self.decoder.context, _MAX_LONG_TOKENS)
        return length if length > self.windows.shape[1] else None

    def long_sample(self, others: Array, last: Array, steps: int) -> Sample:
        """For the model's own signatures. So many tokens at the end of the `last` window are read one by one."""
        tokens = long_window(others, last, self.format, self.long_tokens or len(last))
        start = len(tokens) - 1 - min(steps, len(last) // 2)
        return replace(stepwise_sample(self.decoder, tokens, start, steps, self.format.pad), name=LONG_WINDOW)

    def stepwise(self) -> Iterator[Sample]:
        """Each window as the runtime reads it."""
        windows = self.windows
        for number, tokens in enumerate(windows, start=1):
            if self.long_tokens and number % min(_LONG_SHARE, len(windows)) == 0:
                yield self.long_sample(windows[number % len(windows) :], tokens, _COMPARED_STEPS)
            else:
                yield stepwise_sample(self.decoder, tokens, len(tokens) // 2, _COMPARED_STEPS, self.format.pad)


def tokens_of(windows: Iterable[Sample]) -> Array:
    return np.concatenate([sample.calls[0].inputs[0] for sample in windows])
