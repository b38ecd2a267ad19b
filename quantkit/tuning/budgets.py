"""Judges a model against the user's budgets, with the uncertainty that the samples leave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.sample import Call, Sample
from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import NEEDS_LABELS
from quantkit.evaluation.classes import Classification, paired_change
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared, Evaluator
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.results.tuning import Check, Metric

_Z = 1.96
# With fewer samples, their spread says too little about the spread of others.
FEWEST_TO_TELL = 20
_JACKKNIFE_GROUPS = 10
# Beyond this, more samples are a better answer to doubt than more ops in float.
_MOST_PAID_FOR_DOUBT_DB = 0.5
# With a standard error of 1 dB, checking a somewhat better model says little more than tossing a coin.
_VAGUE_CHECK_DB = _Z
# How far one step of the search trusts the rule that a drop grows with the error to the power 1.5.
_LONGEST_STEP_DB = 6.0


@dataclass(frozen=True, kw_only=True)
class Budgets:
    min_sqnr: float | None = None
    max_drop: float | None = None
    max_size: int | None = None
    metric: Any = None
    box_layout: str | None = None

    def __post_init__(self) -> None:
        for name in ("min_sqnr", "max_drop", "max_size"):
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, int | float | np.number) and math.isfinite(limit)):
                raise QuantkitError(f"{flag(name)} must be a finite number, not {limit!r}.")
        if self.max_drop is not None and self.max_drop < 0:
            raise QuantkitError("--max-drop is how much may be lost, so it cannot be negative.")
        if self.max_size is not None and self.max_size <= 0:
            raise QuantkitError("--max-size must be more than 0 bytes.")
        if self.metric is not None and not (callable(self.metric) and self.max_drop is not None):
            raise QuantkitError(
                "metric must be a function of outputs and labels, with max_drop for how far it may fall."
            )
        if not self.on_accuracy and self.max_size is None:
            raise QuantkitError("There is no budget to meet. Give --min-sqnr, --max-drop or --max-size.")

    @property
    def on_accuracy(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None


def flag(budget: str) -> str:
    return f"--{budget.replace('_', '-')}"


@dataclass(frozen=True)
class Standing:
    check: Check
    slack_db: float
    """About how much more error the model could have, and still be expected to pass the final check."""
    shortfall_db: float
    """About how much less error it would take to pass on these very samples."""
    tells: bool
    """Whether the samples are enough for a somewhat better model to be shown to meet the budget."""


@dataclass(frozen=True)
class Judgement:
    errors: Errors
    size_bytes: int
    standings: tuple[Standing, ...]
    """For the budgets on accuracy."""

    @property
    def sqnr_db(self) -> float:
        return self.errors.sqnr_db

    @property
    def slack_db(self) -> float:
        return min((standing.slack_db for standing in self.standings), default=0.0)


class _LastOutputs:
    """Keeps what the user's own metric takes: each sample's label, and both models' outputs of its last call."""

    def __init__(self) -> None:
        self.rows: list[tuple[Sample, list[Array], list[Array]]] = []

    def add(self, compared: Compared) -> None:
        without_inputs = Sample((Call(compared.sample.entry, ()),), compared.sample.label)
        self.rows.append((without_inputs, compared.expected[-1], compared.actual[-1]))


def judge(evaluator: Evaluator, model: Model, budgets: Budgets, unfitted: int, checked: int) -> Judgement:
    """No weight was fitted to the first `unfitted` samples. `checked` is how many samples the final check has."""
    reference = evaluator.reference
    scored = _LastOutputs()
    classification = Classification(reference.entries)
    metric = scored if budgets.metric else classification
    evaluation = evaluator.evaluate(model, [] if budgets.max_drop is None else [metric], "Checking")
    errors = evaluation.errors
    scale = checked / len(errors)
    standings = []
    if budgets.min_sqnr is not None:
        standings.append(_sqnr_standing(errors, budgets.min_sqnr, unfitted, scale))
    if budgets.max_drop is not None and budgets.metric:
        standings.append(_metric_standing(reference, scored.rows, budgets.metric, budgets.max_drop, scale))
    elif budgets.max_drop is not None:
        standings.append(_top1_standing(classification, budgets.max_drop, scale))
    return Judgement(errors, evaluation.size_bytes, tuple(standings))


def _check(budget: str, limit: float, value: float, margin: float, samples: int) -> Check:
    room = (value - limit if budget == "min_sqnr" else limit - value) + 1e-9
    verdict = "missed" if room < 0 else "met" if room >= margin and samples >= FEWEST_TO_TELL else "unsure"
    return Check(budget=budget, limit=float(limit), value=value, margin=margin, verdict=verdict)


def size_check(limit: int, size: int) -> Check:
    return Check(budget="max_size", limit=limit, value=size, margin=0, verdict="met" if size <= limit else "missed")


def _sqnr_standing(errors: Errors, limit: float, unfitted: int, scale: float) -> Standing:
    count = len(errors)
    margin = errors.margin_db(_Z)
    later = errors.margin_db(_Z / scale**0.5)
    # One standard error, since the check can still send the search back. Fitted samples may flatter the model.
    feared = min(errors.sqnr_db - margin / _Z, errors[:unfitted].sqnr_db)
    slack = feared - limit - min(later, _MOST_PAID_FOR_DOUBT_DB)
    tells = count >= FEWEST_TO_TELL and margin <= _MOST_PAID_FOR_DOUBT_DB
    return Standing(
        _check("min_sqnr", limit, errors.sqnr_db, margin, count),
        slack,
        limit - errors.sqnr_db + min(margin, _MOST_PAID_FOR_DOUBT_DB),
        tells,
    )


def excused_by(searched: Errors, final: Judgement) -> Judgement:
    """Two hard samples can sink a small check. Its narrow miss is then in doubt, if all samples together pass."""
    pooled = searched.joined(final.errors)

    def reviewed(standing: Standing) -> Standing:
        check = standing.check
        by_chance = check.verdict == "missed" and check.margin >= max(check.limit - check.value, _VAGUE_CHECK_DB)
        if check.budget != "min_sqnr" or not by_chance:
            return standing
        # By a standard error, since the search's own samples flatter its choice.
        together = _sqnr_standing(pooled, check.limit, len(pooled), 1).check
        excused = together.value - together.margin / _Z >= check.limit
        return replace(standing, check=replace(check, verdict="unsure")) if excused else standing

    return replace(final, standings=tuple(map(reviewed, final.standings)))


def _drop_slack(feared: float, limit: float) -> float:
    if min(feared, limit) <= 0:
        return _LONGEST_STEP_DB if feared <= limit else -_LONGEST_STEP_DB
    return float(np.clip(20 / 1.5 * math.log10(limit / feared), -_LONGEST_STEP_DB, _LONGEST_STEP_DB))


def samples_needed(limit: float) -> int | None:
    """The fewest labelled samples that can show a drop of top-1 to be within the limit: if no answer changes."""
    return math.ceil(100 * _Z * math.sqrt(2) / limit) if limit > 0 else None


def _top1_standing(classification: Classification, limit: float, scale: float) -> Standing:
    found = classification.classifier()
    if found is None or not (count := found[1].counts["labelled"]):
        raise QuantkitError(NEEDS_LABELS)
    lost, gained = found[1].counts["lost"], found[1].counts["gained"]
    change, needed = paired_change(lost, gained, count), samples_needed(limit) or math.inf
    drop = 100 * (lost - gained) / count
    feared = drop + 100 * _Z * math.sqrt(lost + gained) / count
    if count * scale >= needed:
        later = paired_change(round(lost * scale), round(gained * scale), round(count * scale))
        # The two sets of samples err independently.
        feared = drop + math.hypot(feared - drop, later.points - later.low)
    return Standing(
        _check("max_drop", limit, drop, -change.low - drop, count),
        _drop_slack(feared, limit),
        -_drop_slack(-change.low if count >= needed else drop, limit),
        count >= needed,
    )


def _metric_standing(
    reference: Program,
    scored: Sequence[tuple[Sample, list[Array], list[Array]]],
    metric: Metric,
    limit: float,
    scale: float,
) -> Standing:
    def score(places: Sequence[int], side: int) -> float:
        rows = [scored[place] for place in places]
        outputs = [
            {port.name: value for port, value in zip(reference.entries[sample.entry].outputs, both[side], strict=True)}
            for sample, *both in rows
        ]
        result = metric(outputs, [sample.label for sample, _, _ in rows])
        try:
            return float(result)
        except (TypeError, ValueError):
            raise QuantkitError(f"The metric must return one number, not {type(result).__name__}.") from None

    everything = range(len(scored))
    if not math.isfinite(original := score(everything, 0)):
        raise QuantkitError(f"The metric is {original} for the float model. Check the function and the labels.")
    drop, groups = original - score(everything, 1), min(_JACKKNIFE_GROUPS, len(scored))
    # Scores such as mAP are no mean over samples, so the doubt comes from leaving out each group in turn.
    parts = ([place for place in everything if place % groups != group] for group in range(groups if groups > 1 else 0))
    drops = [value for part in parts if math.isfinite(value := score(part, 0) - score(part, 1))]
    doubt = _Z * float(np.std(drops)) * math.sqrt(groups - 1) if drops else 0.0
    # A score that counts answers and did not move at all may still move on one sample in a third of this many.
    margin = doubt or 3 * abs(original) / len(scored)
    drop = drop if math.isfinite(drop) else float(np.finfo(np.float32).max)
    slack = _drop_slack(drop + math.hypot(doubt, doubt / math.sqrt(scale)), limit)
    tells = len(scored) >= FEWEST_TO_TELL and margin < limit
    return Standing(
        _check("max_drop", limit, drop, margin, len(scored)), slack, -_drop_slack(drop + margin * tells, limit), tells
    )
