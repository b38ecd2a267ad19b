"""The start of a run: read the model, read the samples once, and calibrate."""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from quantkit.calibration.calibrator import calibrate_model
from quantkit.calibration.statistics import Observed, Statistics, merge_into, observations_for
from quantkit.data.encoders import encoded
from quantkit.data.feed import Feed
from quantkit.data.store import Kept, Store, Subset
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.evaluator import Evaluator
from quantkit.formats.programs import export_program, source_program
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.language.decoding import HELD_WINDOWS, Decoding, decoding_to_fit
from quantkit.ops.table import CASTS
from quantkit.passes.requantizing import weights_to_expand
from quantkit.passes.sizes import Resizing, find_free_axes
from quantkit.passes.splitting import SplitOutput, split_outputs
from quantkit.plan.advice import Adviser, check_combination
from quantkit.plan.requests import clips_ranges, is_as_asked, quantizes_activations, requests_of
from quantkit.preparation import load_model, prepare
from quantkit.recipe import Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample
from quantkit.targets.catalog import target_of
from quantkit.targets.missing import refuse_missing_ops

logger = logging.getLogger(__name__)

# Ranges hardly move beyond this many samples, and the time grows with each.
CALIBRATION_SAMPLES = 500
# How many samples each effort keeps for fitting and checking.
_KEPT = {"fast": 8, "balanced": 256, "best": 512}
# One in this many of those is held out from fitting, to judge each technique on.
_HELD_SHARE = 4
_ROUNDED_TWICE = (
    "The weights came quantized, and were rounded again to the form that you asked for. The figures are against the "
    "file that you gave, so they leave out the first rounding. A float export is the better start."
)


@dataclass
class Job:
    """One model with its samples and statistics: all that the later stages start from."""

    source: Source
    original: Model
    """As imported, with its outputs split if the recipe asks for that."""
    model: Model
    """Simplified."""
    recipe: Recipe
    runner: Runner
    reference: Program
    """The original as a file, which every result is measured against."""
    splits: tuple[SplitOutput, ...] = ()
    resizings: tuple[Resizing, ...] = ()
    """Other input sizes at which the source runs, and so the result must."""
    observed: dict[str, Observed] = field(default_factory=dict)
    """The statistics, by tensor key."""
    kept: Subset = field(default_factory=Subset)
    """A bounded subset of the samples, which can be read again."""
    calibrated: bool = False
    """Whether the ranges come from this job's samples."""
    samples_read: int = 0
    samples_available: int | None = None
    warnings: list[str] = field(default_factory=list)
    decoding: Decoding | None = None
    """For a decoder with text. The model's first entry point is then its window, which the samples call."""
    command: str = "quantkit quantize"
    """The one that the user ran, which no advice should name."""
    _evaluators: dict[Program, Evaluator] = field(default_factory=dict, repr=False)

    def evaluator(self, reference: Program | None = None) -> Evaluator:
        """On the held-out samples. Every step shares it, so that the float model runs on them only once."""
        reference = reference or self.reference
        if reference not in self._evaluators:
            columns = None if reference == self.reference else self.evaluator().columns
            self._evaluators[reference] = Evaluator(
                self.runner, reference, self.held, graph=self.model, columns=columns
            )
        return self._evaluators[reference]

    @property
    def adviser(self) -> Adviser:
        return Adviser(self.recipe, frozenset([self.command, *["--data"] * bool(self.samples_read)]))

    @property
    def held(self) -> Subset:
        """The samples that no weight is fitted to. When nothing is fitted, that is all of them.

        They are the same at every effort that fits, so that the efforts' figures compare.
        """
        count = len(self._kept_at("balanced")) // _HELD_SHARE
        count = min(count, HELD_WINDOWS) if self.decoding else count
        return self.kept[:count] if count and self.recipe.effort != "fast" else self.kept

    @property
    def holds_out(self) -> bool:
        """False if the checked samples are so few that they alone set the ranges, which then fit them too well."""
        return not self.calibrated or len(self.fit) > 0 or len(self.kept) >= _KEPT["fast"]

    @property
    def fit(self) -> Subset:
        """The samples that weights are fitted to."""
        return self.kept[len(self.held) :]

    def at_effort(self, effort: str) -> "Job":
        """The job that a lower effort would have started."""
        return replace(self, recipe=replace(self.recipe, effort=effort), kept=self._kept_at(effort))

    def _kept_at(self, effort: str) -> Subset:
        """The store ranks the samples of each entry point, so a lower effort keeps the first of the same series."""
        by_entry = Counter(item.sample.entry for item in self.kept.items)
        return self.kept[: sum(min(count, _KEPT[effort]) for count in by_entry.values())]


def start_job(
    source: Source, data: Any, stats: Statistics | None, recipe: Recipe, runner: Runner, annotated: bool = False
) -> Job:
    """`annotated` says that boxes or masks will be needed. Otherwise their files are not even opened."""
    check_combination(recipe)
    original = load_model(source, runner)
    if not any(op.kind not in CASTS and (op.float_inputs() or op.float_outputs()) for op in original.ops()):
        raise QuantkitError(f"{source.title} is already fully quantized, or has no float op. Give the float model.")
    integers = quantizes_activations(recipe)
    reference = source_program(source, original, runner, recipe.feedback)
    resizings = find_free_axes(original, reference, runner) if target_of(recipe).resizes else ()
    splits = split_outputs(original, recipe.feedback) if recipe.split_outputs else ()
    if splits:
        reference = export_program(original, runner, source.title, recipe.feedback)
    job = Job(source, original, prepare(original, recipe, runner), recipe, runner, reference, splits, resizings)
    if recipe.split_outputs and not splits:
        job.warnings.append("--split-outputs changed nothing, since no output is joined from parts in the graph.")
    if any(weights_to_expand(original, partial(is_as_asked, recipe))):
        job.warnings.append(_ROUNDED_TWICE)
    requests_of(job.model, recipe)  # A rule that matches nothing fails now, not after calibration.
    refuse_missing_ops(job.model, target_of(recipe), final=False)
    if stats is not None:
        job.observed = observations_for(stats, source.sha256)
    if decoding := decoding_to_fit(source, original, data, recipe, runner, has_statistics=stats is not None):
        _take_text(job, decoding)
    elif data is not None:
        _read_samples(job, encoded(data, source, reference), calibrate=integers and stats is None, annotated=annotated)
    return job


def _take_text(job: Job, decoding: Decoding) -> None:
    """From here on the job's model has the decoder's window, and its samples are windows of text."""
    job.decoding = decoding
    job.model = decoding.with_window(job.model)
    job.reference = decoding.window_program(job.model, job.runner)
    job.kept = decoding.kept(job.recipe.seed)
    job.samples_read = len(job.kept)
    job.warnings += decoding.warnings


def _read_samples(job: Job, data: Any, calibrate: bool, annotated: bool) -> None:
    """Reads the data once, calibrating on the way if asked, and keeps some of the samples."""
    recipe = job.recipe
    runner = job.runner
    feed = Feed(
        data,
        job.reference,
        state=recipe.state,
        limit=recipe.samples,
        default_limit=CALIBRATION_SAMPLES,
        seed=recipe.seed,
        annotated=annotated,
    )
    fits = recipe.effort != "fast"
    hold_back = _KEPT["balanced"] // _HELD_SHARE if calibrate and fits else 0
    store = Store(_KEPT[recipe.effort], recipe.seed, runner.scratch_file, hold_back)
    job.calibrated = calibrate
    if calibrate:
        _calibrate(job, feed, store)
    else:
        deque(store.passing(feed), maxlen=0)  # Reads them all, so that the store can choose.
        job.kept = store.subset()
    job.samples_read = feed.used
    job.samples_available = feed.available
    job.warnings += feed.warnings
    logger.info("Read %d sample(s): %d to fit to, and %d to check on.", feed.used, len(job.fit), len(job.held))
    if idle := [e.signature for n, e in enumerate(job.reference.entries) if not len(job.kept.of_entry(n))]:
        job.warnings.append(f"There were no samples for the signature(s) {listed(idle)}, so they were not checked.")


def _calibrate(job: Job, feed: Feed, store: Store) -> None:
    """Ranges are taken over all the samples, but the channels' moments are kept apart for the held-out ones.

    Equalization fits every channel to its extremes, so only other samples can show how far they are then passed.
    """
    late: list[Kept] = []

    def all_but_the_held_out() -> Iterator[Sample]:
        yield from store.passing(feed)
        job.kept = store.subset()
        held = set(job.held.items) if len(job.fit) else set()
        waiting = store.held_back().items
        late.extend(item for item in waiting if item in held)
        yield from (item.load() for item in waiting if item not in held)

    recipe = job.recipe
    observe = partial(
        calibrate_model, job.model, runner=job.runner, entries=job.reference.entries, histograms=clips_ranges(recipe)
    )
    job.observed = observe(all_but_the_held_out(), channels=recipe.effort != "fast", count=feed.expected)
    for key, seen in observe(Subset(late), channels=True).items() if late else ():
        merge_into(job.observed, key, seen)
        job.observed[key] = replace(job.observed[key], held_channels=seen.channels)
