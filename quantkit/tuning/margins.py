"""How far a model is within its budgets, in decibels of error, after a margin for the choice of samples."""

import math

import numpy as np

from quantkit.evaluation.budget import Budget
from quantkit.evaluation.check import check_budgets, drop_of
from quantkit.evaluation.judges.judge import Evidence
from quantkit.kernels.measures import Z_95, decibels
from quantkit.results.comparison import Check

# A wider interval than this calls for more samples, not for more float ops.
MAX_MARGIN_DB = 3.0
# The margin on a drop leaves a tenth of its limit, since only the float model is sure to lose nothing.
_MAX_MARGIN_SHARE = 0.9
# A drop is taken to grow with the error's size to this power: between the 1 of changed answers, and the 2 of a smooth
# score near its peak.
_DROP_POWER = 1.5
# That rule is rough, so it is trusted only for a factor of two in the error's size.
_LONGEST_STEP_DB = 6.0


def slack_db(evidence: Evidence, budget: Budget, forgive_chance: bool = True) -> float:
    """That of the tightest budget on accuracy. It is negative for a damaged model, and otherwise 0 with no budget."""
    slacks = [
        _drop_slack_db(check, forgive_chance) if check.metric else _noise_slack_db(check)
        for check in check_budgets(budget, evidence)
    ]
    # Changed answers and collapsed outputs do not say how much less error would mend them, so that is a long step.
    damage_slack = -_LONGEST_STEP_DB if evidence.damage and evidence.room_db >= 0 else evidence.room_db
    return min(min(slacks, default=0.0), damage_slack)


def misses(evidence: Evidence, budget: Budget) -> bool:
    return any(check.verdict == "missed" for check in check_budgets(budget, evidence))


def _noise_slack_db(check: Check) -> float:
    if check.budget == "min_sqnr":
        return check.value - min(check.margin, MAX_MARGIN_DB) - check.limit
    at_least_db = max(decibels(check.value + check.margin), decibels(check.value) - MAX_MARGIN_DB)
    return at_least_db - decibels(check.limit)


def _drop_slack_db(check: Check, forgive_chance: bool) -> float:
    assert check.metric
    drop, least, _ = drop_of(check.metric)
    if least <= 0 and forgive_chance:
        # Any small change moves a score such as mAP either way. A loss that may be chance is forgiven a standard error.
        drop -= check.margin / Z_95
    elif check.margin < check.limit:
        # The search's samples and the final check's err independently.
        drop += min(math.sqrt(2) * check.margin, _MAX_MARGIN_SHARE * check.limit)
    if min(drop, check.limit) <= 0:
        return _LONGEST_STEP_DB if drop <= check.limit else -_LONGEST_STEP_DB
    return float(np.clip(20 / _DROP_POWER * math.log10(check.limit / drop), -_LONGEST_STEP_DB, _LONGEST_STEP_DB))
