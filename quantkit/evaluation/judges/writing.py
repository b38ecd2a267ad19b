"""Judges an encoder-decoder: by the divergence at each step of the float model's text, and by what it writes itself.

Both models first read the float model's tokens. Where the quantized one would have chosen the same at every step, that
is its own text too. Otherwise it writes on from the first step at which they part.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from quantkit.data.store import Kept, Shelf
from quantkit.errors import Kind, Notice, concerning, listed, merged
from quantkit.evaluation import closeness
from quantkit.evaluation.evaluator import Compared, Evaluator
from quantkit.evaluation.judges.judge import Evidence, Judge, Question
from quantkit.evaluation.judges.next_token import Steps, parts_by
from quantkit.evaluation.losses import Column, Losses
from quantkit.evaluation.measures import DAMAGED_DB, Gauge, percent
from quantkit.evaluation.metrics.spec import with_interval
from quantkit.evaluation.scoring import TaskScores, require_values
from quantkit.evaluation.transcripts import WER, Transcripts, errors_in
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.language.transcribing import Transcriber
from quantkit.plan.advice import TUNE
from quantkit.runtime.program import Program, Sample

# docs/encoder-decoders.md has the evidence for these marks.
_DIVERGENCE = Gauge(name="kl", title="KL divergence of the next token", damaged=0.1)
_CHANGED_WORDS = Gauge(
    name="words",
    title="Words changed, near ties forgiven",
    damaged=0.05,
    power=2,
    shown=percent,
    unit="%",
    counts_events=True,
)
# One step is damaged if its divergence passes this in half the samples, of at least so many.
_DAMAGED_STEP = 0.5
_MIN_AT_A_STEP = 3
# As for classes, a token is as good a choice if the float model gave it this share of the best one's probability.
_NEAR_TIE = 0.67
# A text stops early if it lacks this share of the float model's tokens, and at least so many.
_MISSING_SHARE, _MIN_MISSING = 1 / 3, 3
# It repeats itself if this many more of its runs of three tokens occurred before.
_RUN, _MIN_REPEATS = 3, 6
STOPS_EARLY, REPEATS = "stops early", "repeats itself"
_FLOAT_NEVER_STOPS = (
    "The FLOAT model wrote nothing, or went on to the end of its context, for {} of {} samples. These figures then say "
    "little. Check the features, the tokenizer and the prompt, and that the samples are short enough for the model."
)


class _Parting(NamedTuple):
    sample: Kept
    step: int
    """How many tokens both models agree on."""
    is_near_tie: bool


@dataclass
class _Partings:
    """Finds the first step at which the quantized model would leave the float model's text."""

    transcriber: Transcriber
    shelf: Shelf
    samples: list[Sample] = field(default_factory=list)
    """Without their calls."""
    found: dict[int, _Parting] = field(default_factory=dict)

    def add(self, sample: Sample, expected: Array, actual: Array) -> None:
        chosen = actual.argmax(axis=1)
        for step, allowed in enumerate(self.transcriber.prompt.choices[1:]):
            chosen[step] = allowed[int(actual[step, list(allowed)].argmax())]
        wanted = sample.written[1:]
        if (differs := chosen != wanted).any():
            step = int(differs.argmax())
            gap = expected[step, wanted[step]] - expected[step, chosen[step]]
            kept = self.shelf.keep(Sample(sample.calls[:1], written=sample.written))
            self.found[len(self.samples)] = _Parting(kept, step + 1, bool(gap < -np.log(_NEAR_TIE)))
        self.samples.append(Sample((), name=sample.name, transcript=sample.transcript, written=sample.written))

    def written_by(self, program: Program) -> list[tuple[int, ...]]:
        """The quantized model's own tokens for each sample."""

        def write(parting: _Parting) -> tuple[int, ...]:
            sample = parting.sample.load()
            return self.transcriber.write(program, sample.calls[0].inputs, sample.written[: parting.step])

        own = dict(zip(self.found, self.transcriber.runner.map(write, self.found.values()), strict=True))
        for parting in self.found.values():
            self.shelf.drop(parting.sample)
        return [own.get(number, sample.written) for number, sample in enumerate(self.samples)]

    def is_forgiven(self, number: int) -> bool:
        return number in self.found and self.found[number].is_near_tie


@dataclass
class _Watcher:
    steps: Steps
    partings: _Partings

    def add(self, compared: Compared) -> None:
        self.partings.add(compared.sample, *self.steps.add(compared, len(compared.sample.written) - 1))


def _fault(transcriber: Transcriber, expected: tuple[int, ...], actual: tuple[int, ...]) -> str:
    wanted, got = map(transcriber.own_tokens, (expected, actual))
    if _repeats(got) >= _repeats(wanted) + _MIN_REPEATS:
        return REPEATS
    missing = len(wanted) - len(got)
    is_short = missing >= max(_MISSING_SHARE * len(wanted), min(_MIN_MISSING, len(wanted)), 1)
    # A float model that never stops is the one at fault.
    return STOPS_EARLY if is_short and transcriber.has_stopped(expected) and _repeats(wanted) < _MIN_REPEATS else ""


def _repeats(tokens: tuple[int, ...]) -> int:
    runs = [tokens[start : start + _RUN] for start in range(len(tokens) - _RUN + 1)]
    return len(runs) - len(set(runs))


def _worst_step(divergences: list[Array]) -> tuple[int, float]:
    """The position with the highest median divergence. A mean over all positions would hide one that is broken."""
    by_step = defaultdict(list)
    for sample in divergences:
        for step, value in enumerate(sample.tolist()):
            by_step[step].append(value)
    enough = min(_MIN_AT_A_STEP, len(divergences))
    medians = {step: float(np.median(values)) for step, values in by_step.items() if len(values) >= enough}
    return max(medians.items(), key=lambda pair: pair[1], default=(0, 0.0))


def _with_changed_words(losses: Losses, transcripts: Transcripts, partings: _Partings, output: str) -> Losses:
    edits, lengths = np.array([errors_in(row.float_text, row.quantized_text) for row in transcripts.rows], float).T
    edits *= [not partings.is_forgiven(number) for number in range(len(edits))]
    return losses.with_column(Column("tokens", _CHANGED_WORDS, output), edits, lengths)


def _examine(
    transcriber: Transcriber, evaluator: Evaluator, candidate: Model | Program, question: Question
) -> Evidence:
    runner = evaluator.runner
    _ = evaluator.survey  # Timing needs these first samples later, when a stream has none left.
    steps = Steps(evaluator.reference)
    partings = _Partings(transcriber, Shelf(runner.scratch_file))
    with ExitStack() as cleanup:
        if isinstance(candidate, Model):
            candidate = export_program(candidate, runner, "the quantized model")
            cleanup.callback(runner.discard, candidate)
        evaluation = evaluator.evaluate(candidate, [_Watcher(steps, partings)], "Comparing")
        require_values(evaluation.errors)
        written = partings.written_by(evaluation.aligned.program)

    transcripts = Transcripts(steps.name)
    for number, (sample, own) in enumerate(zip(partings.samples, written, strict=True)):
        fault = "" if partings.is_forgiven(number) else _fault(transcriber, sample.written, own)
        transcripts.add(sample, transcriber.text(sample.written), transcriber.text(own), fault)
    scores = [transcripts.score(name) for name in [spec.name for spec in question.budget.specs] or [WER]]
    metrics = tuple(map(with_interval, scores))

    errors = evaluation.errors
    losses = _with_changed_words(errors.by_task, transcripts, partings, steps.name)
    step, step_kl = _worst_step(steps.divergences)
    accepted = question.budget.max_kl
    mark_db = DAMAGED_DB if accepted is None else min(DAMAGED_DB, _DIVERGENCE.decibels(accepted))
    faults = {fault: [row.name for row in transcripts.rows if row.fault == fault] for fault in (STOPS_EARLY, REPEATS)}
    others = [f"its text {fault} for {len(names)} sample(s)" for fault, names in faults.items() if names]
    others += [f"at position {step} the KL divergence is {step_kl:.3g}"] * (step_kl > _DAMAGED_STEP)
    damage = [*_past_the_mark(losses, DAMAGED_DB), *others]
    idle = sum(
        not transcriber.has_stopped(one.written) or not transcriber.text(one.written) for one in partings.samples
    )
    is_idle = 2 * idle > len(written)

    warnings = [Notice(Kind.NO_GROUNDS, _FLOAT_NEVER_STOPS.format(idle, len(written)))] * is_idle
    if damage:
        advice = question.adviser.advice({"block_size": 32}, {"weight_bits": 8}, {"scheme": "dynamic"}, TUNE)
        names = [name for names in faults.values() for name in names]
        text = f"The quantized model is FAR FROM the float model: {listed(damage)}.{advice}"
        warnings.append(Notice(Kind.DAMAGE, text + (concerning(names) if names else "")))
    else:
        warnings += merged(closeness.doubts(losses))
    at_chance = any(metric.float_at_chance for metric in metrics)
    return Evidence(
        errors=errors,
        size_bytes=evaluation.size_bytes,
        # A loose limit on the divergence accepts noise of any size, but no text that is broken.
        damage=(*_past_the_mark(losses, mark_db), *others),
        no_grounds=("the float model writes nothing, or never stops",) * is_idle,
        room_db=errors.by_task.db - mark_db,
        scores=TaskScores(metrics, None, None, ()),
        figures={
            **steps.figures(errors),
            **closeness.task_figures(losses, bool(damage), errors.by_sqnr.low_db),
            "metrics": metrics,
            "float_at_chance": at_chance,
            "worst_step": step,
            "worst_step_kl": step_kl,
            "stopped_early": len(faults[STOPS_EARLY]),
            "repeating": len(faults[REPEATS]),
            "changed_transcripts": scores[0].changed,
        },
        warnings=(*warnings, *dict.fromkeys(warning for score in scores for warning in score.warnings)),
    )


def _past_the_mark(losses: Losses, mark_db: float) -> Iterator[str]:
    return (closeness.measure_of(losses, column).clause for column in losses.surely_under(mark_db))


def judge_of(transcriber: Transcriber) -> Judge:
    """It needs the tokenizer and the prompt, so a task makes it, and no program alone suits it."""
    return Judge(
        parts=partial(parts_by, _DIVERGENCE),
        examine=partial(_examine, transcriber),
        budgets=frozenset(["max_kl", "max_drop", "text_metric"]),
        other_budgets="An encoder-decoder is judged by its tokens. Use --max-kl, or --max-drop with --metric wer or cer.",
        damage_fails=True,
    )
