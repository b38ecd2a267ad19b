"""How one model stands against the budgets, as the search steers by it."""

from dataclasses import dataclass

from quantkit.evaluation.budget import Budget
from quantkit.evaluation.check import check_budgets
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.judges.judge import Evidence
from quantkit.tuning.margins import BudgetMargin, damage_slack_db, drop_margin, sqnr_margin


@dataclass(frozen=True)
class Judgement:
    """How one model did on one set of samples."""

    evidence: Evidence
    size_bytes: int
    margins: tuple[BudgetMargin, ...]
    """For the budgets on accuracy. That of the drop comes last, if it was judged."""

    @property
    def errors(self) -> Errors:
        return self.evidence.errors

    @property
    def slack_db(self) -> float:
        """That of the tightest budget. None is met by a damaged model."""
        tightest = min((margin.slack_db for margin in self.margins), default=0.0)
        return min(tightest, damage_slack_db(self.evidence))


def judgement_of(evidence: Evidence, budget: Budget, unfitted: int, checked: int) -> Judgement:
    """No weight was fitted to the first `unfitted` samples. `checked` is how many samples the final check has."""
    check_share = checked / len(evidence.errors)
    margins = [
        drop_margin(check, check_share)
        if check.metric
        else sqnr_margin(check, evidence.errors, budget.accepted_db, unfitted, check_share)
        for check in check_budgets(budget, evidence)
    ]
    return Judgement(evidence, evidence.size_bytes, tuple(margins))
