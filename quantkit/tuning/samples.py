"""Divides the samples among calibration, the search and the final check.

Calibration reads the user's data exactly as `quantize` would, with the recipe's `samples` and `seed`. Setting samples
aside is therefore only a lower `samples`, and the recipe reproduces the model.
"""

import copy
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.data.batches import fixed_batch
from quantkit.data.encoders import encoded
from quantkit.data.feed import Feed
from quantkit.data.options import Samples
from quantkit.data.reading import is_stateful
from quantkit.data.store import Store, Subset
from quantkit.evaluation.budget import MIN_SAMPLES_TO_TELL
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.job import CALIBRATION_SAMPLES, Job, start_job
from quantkit.language.decoding import is_text_for_decoder
from quantkit.preparation import load_model
from quantkit.progress import progress_bar
from quantkit.recipe import Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample

# SQNR settles on hundreds of samples. A fraction of a point of accuracy takes thousands.
_MAX_FOR_SQNR = 1000
_MAX_FOR_LABELS = 20_000
# Every finished model runs on the search's samples, so more of them cost time and steady the SQNR only a little.
_ENOUGH_TO_SEARCH = 200
# The samples that are kept on disk take no more than this.
_MAX_BYTES = 2 << 30
# One sample in this many is kept out of calibration.
_ASIDE_SHARE = 4
# The final check gets this many of the spare samples before the search gets any.
_MIN_CHECKED_BEFORE_SHARING = 128


@dataclass(frozen=True)
class Split:
    """The calibrated job, with the samples for the search and those for the final check."""

    job: Job
    search: Subset
    unfitted: int
    """How many of those, from the first on, no weight is fitted to."""
    check: Subset
    checked_on: str
    warnings: tuple[str, ...]

    @property
    def only_validation_is_labelled(self) -> bool:
        return self.checked_on == "validation" and has_labels(self.check) and not has_labels(self.search)


def has_labels(samples: Subset) -> bool:
    return any(item.sample.labelled for item in samples.items)


def split(source: Source, data: Any, validation: Any, recipe: Recipe, runner: Runner, labelled: bool) -> Split:
    """`labelled` says that a budget needs labels, and so many samples."""
    data = _replayable(data)
    reader = _Reader(source, recipe, runner)
    if is_text_for_decoder(reader.model, data):
        return _split_text(start_job(source, data, None, recipe, runner), data, validation)
    data = encoded(data, source, reader.program)
    validation = encoded(validation, source, reader.program)
    most = reader.most(_MAX_FOR_LABELS if labelled or is_stateful(reader.program) else _MAX_FOR_SQNR)
    given = None if validation is None else reader.read(validation, reader.most(_MAX_FOR_LABELS))
    most = max(most, 2 * (recipe.samples or 0))
    everything = reader.read(data, most)
    separable = not reader.fills_batches(data, everything)
    if given is None and separable:
        recipe = replace(recipe, samples=_calibration_count(recipe.samples, everything))
    job = start_job(source, data, None, recipe, runner, annotated=True)
    # The job keeps only some of what it read, so read the same again to learn which samples it has seen.
    calibration = reader.read(data, recipe.samples, capacity=most).samples
    calibrated = _digests(calibration)
    kept = _digests(job.kept)
    warnings = list(given.warnings if given else ())
    if job.samples_read <= most and not kept <= calibrated:
        warnings.append(
            "The samples differ from one reading to the next, so the recipe cannot reproduce this model, and samples "
            "that were set aside may have been fitted to. Turn off shuffling and augmentation."
        )
    spare = _without(everything.samples, calibrated | kept) if separable else Subset()
    search = Subset([*job.held.items, *_without(calibration, kept).items])
    if given is None:
        count = max(len(spare) // 2, _MIN_CHECKED_BEFORE_SHARING)
        checked_on = "held-out"
        check = spare[:count]
        spare = spare[count:]
    else:
        checked_on = "validation"
        check = _without(given.samples, calibrated | kept)
        if repeats := len(given.samples) - len(check):
            warnings.append(f"{repeats} validation sample(s) are calibration samples too, so they were left out.")
        spare = _without(spare, _digests(check))
    search = Subset([*search.items, *spare.items])[: None if labelled else _ENOUGH_TO_SEARCH]
    if not len(check):
        checked_on = "calibration"
        check = search
    # If the search has few samples, those that weights are fitted to are better than none.
    filled = Subset([*search.items, *job.fit.items[: max(_ENOUGH_TO_SEARCH - len(search), 0)]])
    return Split(job, filled, len(search), check, checked_on, tuple(warnings))


def _split_text(job: Job, data: Any, validation: Any) -> Split:
    """A decoder is searched on its held-out windows, and checked on windows that it has not seen at all."""
    assert job.decoding is not None
    check = job.decoding.unseen(data if validation is None else validation, MIN_SAMPLES_TO_TELL, job.recipe.seed)
    if not len(check):
        return Split(job, job.held, len(job.held), job.held, "calibration", ())
    return Split(job, job.held, len(job.held), check, "held-out" if validation is None else "validation", ())


@dataclass(frozen=True)
class _Read:
    samples: Subset
    count: int
    """Of the entry point that has most. A stream counts its calls."""
    is_stream: bool
    warnings: list[str]


class _Reader:
    """Reads samples as the job does."""

    def __init__(self, source: Source, recipe: Recipe, runner: Runner) -> None:
        self._recipe = recipe
        self._runner = runner
        self.model = load_model(source, runner)
        self.program: Program = source_program(source, self.model, runner, recipe.feedback)

    def most(self, wanted: int) -> int:
        """As many of those as the disk allows."""
        values = max(sum(math.prod(port.shape) for port in entry.inputs) for entry in self.program.entries)
        return max(min(wanted, _MAX_BYTES // max(4 * values, 1)), 2 * _MIN_CHECKED_BEFORE_SHARING)

    def _feed(self, data: Any, limit: int | None) -> Feed:
        recipe = self._recipe
        return Feed(
            data, self.program, state=recipe.state, limit=limit, default_limit=CALIBRATION_SAMPLES, seed=recipe.seed
        )

    def read(self, data: Any, limit: int | None, capacity: int = 0) -> _Read:
        """Read up to `limit` samples and keep them, or `capacity` of them."""
        feed = self._feed(data, limit)
        counts: Counter[int] = Counter()
        is_stream = False
        store = Store(capacity or limit or 1, self._recipe.seed, self._runner.scratch_file)

        def counted() -> Iterator[Sample]:
            nonlocal is_stream
            with progress_bar("Reading samples", feed.expected, self._runner.progress) as advance:
                for sample in feed:
                    counts[sample.entry] += 1
                    is_stream = sample.in_stream
                    advance(1)
                    yield sample

        for _ in store.passing(counted()):
            pass
        return _Read(store.subset(), max(counts.values()), is_stream, feed.warnings)

    def fills_batches(self, data: Any, everything: _Read) -> bool:
        """Whether single samples are packed into a fixed batch.

        Each count of samples then gives other batches, so none can be known to be new to calibration.
        """
        rows = max(fixed_batch(entry) for entry in self.program.entries)
        return rows > 1 and self.read(data, rows).count < min(rows, everything.count)


def _calibration_count(asked: int | None, everything: _Read) -> int:
    """As many as were asked for, while that leaves a quarter."""
    total = everything.count
    wanted = asked or (total if asked == 0 or everything.is_stream else CALIBRATION_SAMPLES)
    return min(wanted, total - total // _ASIDE_SHARE)


def _prefixes(sample: Sample) -> list[bytes]:
    """A digest of its first call, of its first two, and so on."""
    digest = hashlib.sha256(bytes([sample.entry % 256]))
    found = []
    for call in sample.calls:
        for value in call.inputs:
            digest.update(np.ascontiguousarray(value).data)
        found.append(digest.digest())
    return found


def _digests(samples: Subset) -> set[bytes]:
    return {_prefixes(sample)[-1] for sample in samples}


def _without(samples: Subset, digests: set[bytes]) -> Subset:
    """Those that neither equal a digested sample nor begin with one."""
    return Subset([item for item in samples.items if digests.isdisjoint(_prefixes(item.load()))])


def _replayable(data: Any) -> Any:
    """A one-shot iterator becomes a function that gives its items again."""
    if isinstance(data, Samples):
        return replace(data, source=_replayable(data.source))
    if type(data) is dict:
        return {name: _replayable(part) for name, part in data.items()}
    if not isinstance(data, Iterator) or isinstance(data, Sized):
        return data
    (items,) = itertools.tee(map(copy.deepcopy, data), 1)  # A generator may reuse its buffer.
    return lambda: copy.copy(items)
