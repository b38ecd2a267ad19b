"""Judges an encoder-decoder: by the divergence at each step of the float model's text, and by what it writes itself."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantkit.data.store import Shelf
from quantkit.errors import Kind, Notice, concerning, merged
from quantkit.evaluation import alarms, closeness
from quantkit.evaluation.evaluator import Compared, Evaluation, Evaluator
from quantkit.evaluation.free_running import REPEATS, STOPS_EARLY, FreeRuns, Run
from quantkit.evaluation.judges.judge import Evidence, Judge, Question
from quantkit.evaluation.judges.next_token import Steps, damage_mark, parts_by
from quantkit.evaluation.losses import Column, Losses
from quantkit.evaluation.measures import DAMAGED_DB, Gauge, percent, share_of_events
from quantkit.evaluation.metrics.spec import with_interval
from quantkit.evaluation.metrics.transcripts import WER, Transcripts, errors_in
from quantkit.evaluation.scoring import TaskScores, require_values
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.language.transcribing import Transcriber
from quantkit.plan.advice import TUNE, Adviser
from quantkit.runtime.program import Program

# docs/encoder-decoders.md has the evidence for these marks.
_DIVERGENCE = Gauge(name="kl", title="KL divergence of the next token", damaged=0.1)
_WORDS_OF_A_TRANSCRIPT = share_of_events(
    name="words", title="Words changed, near ties forgiven", damaged=0.05, shown=percent
)
# A translation or a summary has many right wordings, and one other word changes all that follows it.
_WORDS_OF_A_TEXT = replace(_WORDS_OF_A_TRANSCRIPT, damaged=0.3)
# One position is damaged if its divergence passes this in half the samples, of at least so many.
_DAMAGED_STEP = 0.5
_MIN_AT_A_STEP = 3
_FLOAT_IS_IDLE = (
    "The FLOAT model wrote nothing, or went on to the end of its context, for {} of {} samples. These figures then say "
    "little. Check the features, the tokenizer and the prompt, and that the samples are short enough for the model."
)


@dataclass
class _Watcher:
    steps: Steps
    runs: FreeRuns

    def add(self, compared: Compared) -> None:
        self.runs.add(compared.sample, *self.steps.add(compared, len(compared.sample.written) - 1))


def _run(
    transcriber: Transcriber, evaluator: Evaluator, candidate: Model | Program
) -> tuple[Evaluation, Steps, list[Run]]:
    runner = evaluator.runner
    _ = evaluator.survey  # Timing needs these first samples later, when a stream has none left.
    watcher = _Watcher(Steps(evaluator.reference), FreeRuns(transcriber, Shelf(runner.scratch_file)))
    with ExitStack() as cleanup:
        if isinstance(candidate, Model):
            candidate = export_program(candidate, runner, "the quantized model")
            cleanup.callback(runner.discard, candidate)
        evaluation = evaluator.evaluate(candidate, [watcher], "Comparing")
        require_values(evaluation.errors)
        return evaluation, watcher.steps, watcher.runs.of(evaluation.aligned.program)


def _examine(
    transcriber: Transcriber, evaluator: Evaluator, candidate: Model | Program, question: Question
) -> Evidence:
    evaluation, steps, runs = _run(transcriber, evaluator, candidate)
    errors = evaluation.errors
    transcripts = Transcripts(steps.name)
    for run in runs:
        transcripts.add(run.sample, transcriber.text(run.sample.written), transcriber.text(run.written), run.fault)
    scores = [transcripts.score(name) for name in [spec.name for spec in question.budget.specs] or [WER]]
    metrics = tuple(map(with_interval, scores))

    gauge = _WORDS_OF_A_TEXT if transcriber.pair.takes_text else _WORDS_OF_A_TRANSCRIPT
    edits, lengths = np.array([errors_in(row.float_text, row.quantized_text) for row in transcripts.rows], float).T
    counted = edits * [not run.is_forgiven for run in runs]
    losses = errors.by_task.with_column(Column("tokens", gauge, steps.name), counted, lengths)
    step, step_kl = _worst_step(steps.divergences)
    faults = {fault: sum(run.fault == fault for run in runs) for fault in (STOPS_EARLY, REPEATS)}
    broken = [f"its text {fault} for {count} sample(s)" for fault, count in faults.items() if count]
    broken += [f"at position {step} the KL divergence is {step_kl:.3g}"] * (step_kl > _DAMAGED_STEP)
    damage = [*_past(losses, DAMAGED_DB), *broken]
    # A loose limit on the divergence accepts noise of any size, but no text that is broken.
    mark_db = damage_mark(_DIVERGENCE, question.budget.max_kl)

    idle = _idle_warnings(transcriber, runs)
    findings = [_damage_warning(damage, runs, question.adviser)] if damage else merged(closeness.doubts(losses))
    return Evidence(
        errors=errors,
        size_bytes=evaluation.size_bytes,
        damage=(*_past(losses, mark_db), *broken),
        no_grounds=("the float model writes nothing, or never stops",) * len(idle),
        room_db=errors.by_task.db - mark_db,
        scores=TaskScores(metrics, None, None, ()),
        figures={
            **steps.figures(errors),
            **closeness.task_figures(losses, bool(damage), errors.by_sqnr.low_db),
            "metrics": metrics,
            "float_at_chance": any(metric.float_at_chance for metric in metrics),
            "worst_step": step,
            "worst_step_kl": step_kl,
            "stopped_early": faults[STOPS_EARLY],
            "repeating": faults[REPEATS],
            "changed_transcripts": scores[0].changed,
        },
        warnings=(*idle, *findings, *merged(alarms.at_chance(metrics))),
    )


def _worst_step(divergences: list[Array]) -> tuple[int, float]:
    """The position with the highest median divergence. A mean over all positions would hide one that is broken."""
    by_step = defaultdict(list)
    for sample in divergences:
        for step, value in enumerate(sample.tolist()):
            by_step[step].append(max(value, 0.0))
    enough = min(_MIN_AT_A_STEP, len(divergences))
    medians = {step: float(np.median(values)) for step, values in by_step.items() if len(values) >= enough}
    return max(medians.items(), key=lambda pair: pair[1], default=(0, 0.0))


def _past(losses: Losses, mark_db: float) -> list[str]:
    return [closeness.measure_of(losses, column).clause for column in losses.surely_under(mark_db)]


def _idle_warnings(transcriber: Transcriber, runs: list[Run]) -> list[Notice]:
    texts = [run.sample.written for run in runs]
    idle = sum(not transcriber.has_stopped(text) or not transcriber.text(text) for text in texts)
    return [Notice(Kind.NO_GROUNDS, _FLOAT_IS_IDLE.format(idle, len(runs)))] * (2 * idle > len(runs))


def _damage_warning(damage: list[str], runs: list[Run], adviser: Adviser) -> Notice:
    advice = adviser.advice({"block_size": 32}, {"weight_bits": 8}, {"scheme": "dynamic"}, TUNE)
    names = [run.sample.name for run in runs if run.fault]
    text = f"The quantized model is FAR FROM the float model: {'; '.join(damage)}.{advice}"
    return Notice(Kind.DAMAGE, text + (concerning(names) if names else ""))


def judge_of(transcriber: Transcriber) -> Judge:
    """It needs the tokenizer and the prompt, so a task makes it, and no program alone suits it."""
    return Judge(
        parts=partial(parts_by, _DIVERGENCE),
        examine=partial(_examine, transcriber),
        budgets=frozenset(["max_kl", "max_drop", "text_metric"]),
        other_budgets="An encoder-decoder is judged by its tokens. Use --max-kl, or --max-drop of --metric wer or cer.",
        damage_fails=True,
    )
