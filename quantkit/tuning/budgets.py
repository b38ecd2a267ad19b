"""The budgets of a search, and the judgement of one model against them."""

from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import Budget, check_limit
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.evidence import Evidence, Witnesses
from quantkit.evaluation.scoring import Scoring
from quantkit.evaluation.tokens import NextTokens
from quantkit.graph.model import Model
from quantkit.results.tuning import Check
from quantkit.runtime.program import Program
from quantkit.tuning.standings import Standing, damage_slack_db, drop_standing, sqnr_standing


@dataclass(frozen=True, kw_only=True)
class Budgets(Budget):
    """Those of `compare`, and the size. At least one must be given."""

    max_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limit("max_size", self.max_size)
        if self.max_drop is not None and self.max_drop < 0:
            raise QuantkitError("--max-drop is how much may be lost, so it cannot be negative.")
        if self.max_size is not None and self.max_size <= 0:
            raise QuantkitError("--max-size must be more than 0 bytes.")
        if len(self.specs) > 1 or (self.specs and self.max_drop is None):
            raise QuantkitError("The search takes one metric, with --max-drop (max_drop) for how far it may fall.")
        if not self.on_accuracy and self.max_size is None:
            raise QuantkitError("There is no budget to meet. Give --min-sqnr, --max-drop, --max-kl or --max-size.")

    @property
    def on_accuracy(self) -> bool:
        return any(limit is not None for limit in (self.min_sqnr, self.max_drop, self.max_kl))


@dataclass(frozen=True)
class Judgement:
    """How one model did on one set of samples."""

    evidence: Evidence
    size_bytes: int
    standings: tuple[Standing, ...]
    """For the budgets on accuracy. That of the drop comes last, if it was judged."""

    @property
    def errors(self) -> Errors:
        return self.evidence.errors

    @property
    def slack_db(self) -> float:
        """That of the tightest budget. None is met by a damaged model."""
        tightest = min((standing.slack_db for standing in self.standings), default=0.0)
        return min(tightest, damage_slack_db(self.evidence))


def judge(evaluator: Evaluator, model: Model | Program, budget: Budget, unfitted: int, checked: int) -> Judgement:
    """No weight was fitted to the first `unfitted` samples. `checked` is how many samples the final check has."""
    is_decoder = any(entry.logits is not None for entry in evaluator.reference.entries)
    budget.check_applies(is_decoder)
    if is_decoder:
        tokens = NextTokens(evaluator.reference)
        evaluation = evaluator.evaluate(model, [tokens], "Checking")
        evidence = tokens.evidence(evaluation.errors, budget.accepted_db)
    else:
        witnesses = Witnesses(Scoring(evaluator, budget.specs, budget.layout))
        evaluation = evaluator.evaluate(model, [witnesses], "Checking")
        evidence = witnesses.observations(evaluation.errors).evidence(budget.accepted_db)
    check_share = checked / len(evidence.errors)
    standings = [
        drop_standing(check, check_share)
        if check.metric
        else sqnr_standing(check, evidence.errors, budget.accepted_db, unfitted, check_share)
        for check in budget.checks(evidence)
    ]
    return Judgement(evidence, evaluation.size_bytes, tuple(standings))


def size_check(limit: int, size: int) -> Check:
    return Check(budget="max_size", limit=limit, value=size, margin=0, verdict="met" if size <= limit else "missed")
