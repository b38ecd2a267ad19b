"""How far a model is within each budget, in decibels of error, after a safety margin for the choice of samples."""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.evaluation.budget import MIN_SAMPLES_TO_TELL, is_within
from quantkit.evaluation.check import drop_of
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.judges.judge import Evidence
from quantkit.kernels.measures import Z_95
from quantkit.results.tuning import Check

# The largest margin for the final check's sampling error. A wider interval calls for more samples, not more float ops.
_MAX_MARGIN_DB = 0.5
# A drop is taken to grow with the error's size to this power: between the 1 of changed answers, and the 2 of a smooth
# score near its peak. One step of the search trusts that rule only so far.
_DROP_POWER = 1.5
_LONGEST_STEP_DB = 6.0


@dataclass(frozen=True)
class BudgetMargin:
    check: Check
    slack_db: float
    """About how much more error the model could have, and still be expected to pass the final check."""
    shortfall_db: float
    """About how much less error it would take to pass on these very samples."""
    tells: bool
    """Whether the samples are enough for a somewhat better model to be shown to meet the budget."""
    by_chance: bool = False
    """Whether any loss is within the samples' noise, so that more precision would only draw again."""

    def calls_for_better(self, searched: "BudgetMargin | None") -> bool:
        """Whether this final check is worth another search. Two sets of samples seldom both miss by chance."""
        if not is_within(self.check):
            return not self.by_chance or (searched is not None and not is_within(searched.check))
        return self.check.verdict == "unsure" and self.tells


def sqnr_margin(check: Check, errors: Errors, limit: float, unfitted: int, check_share: float) -> BudgetMargin:
    """`limit` is in decibels. `check_share` is how many samples the final check has for each of these."""
    margin = errors.margin_db(Z_95)
    final_margin = errors.margin_db(Z_95 / math.sqrt(check_share))
    # One standard error is enough, since the check can still send the search back. Fitted samples may flatter.
    feared = min(errors.sqnr_db - margin / Z_95, errors[:unfitted].sqnr_db)
    return BudgetMargin(
        check,
        slack_db=feared - limit - min(final_margin, _MAX_MARGIN_DB),
        shortfall_db=limit - errors.sqnr_db + min(margin, _MAX_MARGIN_DB),
        tells=len(errors) >= MIN_SAMPLES_TO_TELL and margin <= _MAX_MARGIN_DB,
    )


def drop_margin(check: Check, check_share: float) -> BudgetMargin:
    """Only a loss that the samples show is worth paying for. Any small change moves a score such as mAP either way."""
    assert check.metric
    drop, least, _ = drop_of(check.metric)
    is_real = least > 0
    tells = is_real and check.margin < check.limit and check.metric.samples >= MIN_SAMPLES_TO_TELL
    # The search's samples and the final check's err independently.
    both_margins = check.margin * math.sqrt(1 + 1 / check_share)
    if not is_real:
        feared = drop - check.margin / Z_95
    elif both_margins < check.limit or tells:
        feared = drop + min(both_margins, check.limit * 0.9)
    else:
        feared = drop
    return BudgetMargin(
        check,
        slack_db=_slack_db(feared, check.limit),
        shortfall_db=-_slack_db(drop + check.margin if tells else drop, check.limit),
        tells=tells,
        by_chance=not is_real and feared <= check.limit,
    )


def damage_slack_db(evidence: Evidence) -> float:
    """Changed answers and collapsed outputs do not say how much less error would mend them, so it is a long step."""
    slack = evidence.room_db - _MAX_MARGIN_DB
    return -_LONGEST_STEP_DB if evidence.damage and evidence.room_db >= 0 else slack


def _slack_db(drop: float, limit: float) -> float:
    if min(drop, limit) <= 0:
        return _LONGEST_STEP_DB if drop <= limit else -_LONGEST_STEP_DB
    return float(np.clip(20 / _DROP_POWER * math.log10(limit / drop), -_LONGEST_STEP_DB, _LONGEST_STEP_DB))
