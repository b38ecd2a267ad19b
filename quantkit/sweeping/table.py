"""From the finished files to the sweep's result: their figures side by side, the ranking, and what to know of both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

from quantkit.errors import Kind, Notice, listed
from quantkit.evaluation.matching import align
from quantkit.formats.importer import import_model
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.results.comparison import Comparison
from quantkit.results.model import QuantizedModel
from quantkit.results.sweep import MissingRow, Sweep, SweepRow
from quantkit.runtime.program import Program
from quantkit.sweeping.figures import common_measures, score_of, unchanged
from quantkit.sweeping.footprint import estimated_time, tensor_bytes
from quantkit.sweeping.processor import this_processor
from quantkit.sweeping.ranking import Ranking
from quantkit.sweeping.timing import Timing, time_in_turns
from quantkit.targets.catalog import target_of
from quantkit.targets.deployment import TrialRun
from quantkit.targets.runtimes import INEXACT_RUNTIMES
from quantkit.targets.target import Target
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.direct import up_to_each_entry
from quantkit.verify.reference import reference_beside

# Turns of one file that differ by more than this factor show that something else was running.
_UNSTEADY = 1.3
_BUSY = "The latencies were unsteady, so more rows count as equally fast. Sweep again while the computer is idle."
_NOT_IN_TURNS = "A language model's latency is that of one token. Each file was timed once, as soon as it was made."
_ESTIMATED_ARENA = "Micro could not load the compiled files here, so its own share of each arena is an estimate."
_SEVERAL_SIGNATURES = "A latency is the sum of one call of each signature."

_Text = TypeVar("_Text", bound=str)


@dataclass(frozen=True)
class Made:
    """A finished form."""

    name: str
    flags: str
    file: str
    recipe_file: str
    model: QuantizedModel
    packed: QuantizedModel
    """In its bundle, if it came in one."""

    @property
    def source(self) -> Source:
        return Source(f"the {self.name} model", self.model._content)

    @property
    def comparison(self) -> Comparison:
        assert self.model.comparison
        return self.model.comparison


@dataclass(frozen=True)
class _Timed:
    """The float model's come first."""

    timings: Sequence[Timing | None]
    float_arena: int | None = None
    notes: tuple[str, ...] = ()


def tabulate(calibrated: Calibrated, made: Sequence[Made], missing: Sequence[MissingRow]) -> Sweep:
    """`calibrated` is that of any form."""
    task = calibrated.task
    target = target_of(task.recipe)
    graphs = [import_model(one.source) for one in made]
    timed = _time(calibrated, made, graphs) if task.calibrates_as_it_reads else _timed_alone(made)
    has_arenas = all(one.model.deployment.arena_bytes for one in made)
    is_estimated = any(one.model.deployment.arena_estimated for one in made)
    speed_by = _speed_by(target, made)
    ranking = Ranking(speed_by)
    rows = ranking.judged(list(_rows(calibrated, made, graphs, timed, has_arenas)))
    chosen, summary = ranking.recommend(rows)
    return Sweep(
        rows=tuple(rows),
        missing=tuple(missing),
        recommended=chosen.name if chosen else None,
        summary=summary,
        target=target.name,
        ram_by="arena" if has_arenas else "tensors" if target.expands_weights_once else "activations",
        speed_by=speed_by,
        checked_on=calibrated.samples.tuning.checked_on,
        checked_samples=made[0].comparison.samples,
        processor=this_processor(),
        notes=(*_in_all([one.model.notes for one in made]), *timed.notes, *[_ESTIMATED_ARENA] * is_estimated),
        warnings=(*calibrated.samples.tuning.warnings, *_warnings(rows, chosen, missing, speed_by)),
    )


def _time(calibrated: Calibrated, made: Sequence[Made], graphs: Sequence[Model]) -> _Timed:
    """On the runtime that verified the files. A GPU's stand-in says nothing of its speed, so there it is the CPU."""
    task, runner = calibrated.task, calibrated.task.runner
    target = target_of(task.recipe)
    samples = list(up_to_each_entry(sample for sample, _ in calibrated.checking.survey).values())
    programs: list[Program] = []
    for one, graph in zip(made, graphs, strict=True):
        program = align(task.float_program, source_program(one.source, graph, runner)).program
        located, _ = target.locate(target, runner, program)  # Its warnings came when the file was verified.
        programs.append(program if located.runtime in INEXACT_RUNTIMES else located)
    baseline, cannot_run = reference_beside(runner, task.float_program, programs[0], samples)
    notes = (_SEVERAL_SIGNATURES,) * (len(samples) > 1)
    if cannot_run:
        return _Timed([None, *time_in_turns(runner, programs, samples)], notes=notes)
    arena = TrialRun(runner, baseline, task.model, samples[0]).facts_from("micro").get("arena_bytes")
    return _Timed(time_in_turns(runner, [baseline, *programs], samples), arena, notes)


def _timed_alone(made: Sequence[Made]) -> _Timed:
    latencies = [made[0].comparison.float_latency_ms, *(one.comparison.quantized_latency_ms for one in made)]
    return _Timed([Timing.of([latency]) if latency else None for latency in latencies], notes=(_NOT_IN_TURNS,))


def _speed_by(target: Target, made: Sequence[Made]) -> str:
    """Vela's cycles leave out the ops on the CPU, so they compare only files that leave it the same ops."""
    deployments = [one.model.deployment for one in made]
    on_cpu = {tuple(op.type for op in deployment.unaccelerated or ()) for deployment in deployments}
    if all(deployment.vela for deployment in deployments) and len(on_cpu) == 1:
        return "cycles"
    return "estimate" if target.accelerated or target.runtime == "micro" else "latency"


def _rows(
    calibrated: Calibrated, made: Sequence[Made], graphs: Sequence[Model], timed: _Timed, has_arenas: bool
) -> Iterator[SweepRow]:
    task = calibrated.task
    target = target_of(task.recipe)
    scores = [score_of(one.comparison) for one in made]
    float_ram = timed.float_arena if has_arenas else tensor_bytes(task.model, task.source.size_bytes, target)
    yield SweepRow(
        name="float",
        size_bytes=made[0].packed.float_bytes,
        ram_bytes=float_ram if "float" in target.precisions else None,
        estimated_time=1.0,
        int8_work=None,
        score=scores[0] and unchanged(scores[0]),
        **_latency_fields(timed.timings[0]),
    )
    measures = common_measures([one.comparison for one in made])
    float_time = estimated_time(task.model, target)
    for one, graph, timing, score, measure in zip(made, graphs, timed.timings[1:], scores, measures, strict=True):
        deployment = one.model.deployment
        yield SweepRow(
            name=one.name,
            flags=one.flags,
            file=one.file,
            recipe_file=one.recipe_file,
            size_bytes=deployment.vela.file_bytes if deployment.vela else one.packed.size_bytes,
            ram_bytes=deployment.arena_bytes if has_arenas else tensor_bytes(graph, one.model.size_bytes, target),
            cycles=deployment.vela.cycles if deployment.vela else None,
            estimated_time=estimated_time(graph, target) / float_time,
            int8_work=one.model.int8_work,
            score=score,
            measure=measure,
            closeness_db=one.comparison._decisive_db,
            verdict=one.comparison.verdict,
            notes=tuple(_surprises(one)),
            model=one.packed,
            **_latency_fields(timing),
        )


def _latency_fields(timing: Timing | None) -> dict[str, Any]:
    return dict(zip(("latency_ms", "latency_low_ms", "latency_high_ms"), timing or (None, None, None), strict=True))


def _surprises(one: Made) -> Iterator[str]:
    rescue = one.model.rescue
    if rescue and rescue.scheme:
        yield f"The rescue made it a {rescue.scheme} model."
    elif rescue and rescue.regions:
        yield f"The rescue raised {sum(len(region.at) for region in rescue.regions)} op(s)."
    steps = one.model.budgets.steps if one.model.budgets else ()
    if taken := [step.step for step in steps if step.ram_bytes or step.size_bytes]:
        yield f"Steps towards the budgets: {listed(taken)}."


def _in_all(groups: Sequence[Sequence[_Text]]) -> list[_Text]:
    return [text for text in groups[0] if all(text in group for group in groups)]


def _warnings(
    rows: Sequence[SweepRow], chosen: SweepRow | None, missing: Sequence[MissingRow], speed_by: str
) -> Iterator[Notice]:
    shared = _in_all([row.model.warnings for row in rows if row.model])
    yield from shared
    if chosen and chosen.model:
        own = (text for text in chosen.model.warnings if text not in shared)
        yield from (Notice(text.kind, f"{chosen.name}: {text}") for text in own)
    if failed := [row.name for row in missing if row.failed]:
        yield Notice(Kind.LEFT_OUT, f"Making {listed(failed)} FAILED. The list of forms that were not made says why.")
    spans = [row.latency_high_ms / row.latency_low_ms for row in rows if row.latency_high_ms and row.latency_low_ms]
    if speed_by == "latency" and spans and median(spans) > _UNSTEADY:
        yield Notice(Kind.NO_GROUNDS, _BUSY)
