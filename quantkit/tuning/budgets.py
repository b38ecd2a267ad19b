"""The budgets of a search, and the judgement of one model against them."""

from dataclasses import dataclass, replace

from quantkit.calibration.runtime.program import Program
from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import Budget, check_limit, drop_check, kl_check
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.scoring import Scoring, require_values
from quantkit.graph.model import Model
from quantkit.kernels.measures import decibels
from quantkit.results.tuning import Check
from quantkit.tuning.standings import Standing, drop_standing, excused_drop, excused_sqnr, sqnr_standing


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

    errors: Errors
    size_bytes: int
    standings: tuple[Standing, ...]
    """For the budgets on accuracy. That of the drop comes last, if it was judged."""

    @property
    def sqnr_db(self) -> float:
        return self.errors.sqnr_db

    @property
    def slack_db(self) -> float:
        """That of the tightest budget."""
        return min((standing.slack_db for standing in self.standings), default=0.0)


def judge(
    evaluator: Evaluator, model: Model | Program, budgets: Budgets, unfitted: int, checked: int, with_drop: bool = True
) -> Judgement:
    """No weight was fitted to the first `unfitted` samples. `checked` is how many samples the final check has."""
    budgets.check_applies(is_decoder=any(entry.logits is not None for entry in evaluator.reference.entries))
    scores = with_drop and budgets.max_drop is not None
    scoring = Scoring(evaluator, budgets.specs, budgets.layout) if scores else None
    evaluation = evaluator.evaluate(model, [scoring] if scoring else [], "Checking")
    errors = evaluation.errors
    require_values(errors)
    check_share = checked / len(errors)
    standings = []
    if budgets.min_sqnr is not None:
        standings.append(sqnr_standing(errors, budgets.min_sqnr, unfitted, check_share))
    if budgets.max_kl is not None:
        standing = sqnr_standing(errors, decibels(budgets.max_kl), unfitted, check_share)
        standings.append(replace(standing, check=kl_check(budgets.max_kl, standing.check)))
    if scoring and budgets.max_drop is not None:
        standings.append(drop_standing(drop_check(budgets.max_drop, scoring.results()), check_share))
    return Judgement(errors, evaluation.size_bytes, tuple(standings))


def size_check(limit: int, size: int) -> Check:
    return Check(budget="max_size", limit=limit, value=size, margin=0, verdict="met" if size <= limit else "missed")


def excused_by(search: Judgement, final: Judgement) -> Judgement:
    """A few hard samples can sink a small check. Its miss is then only in doubt, if all samples together pass."""
    standings = []
    for searched, standing in zip(search.standings, final.standings, strict=True):
        check = standing.check
        if check.verdict != "missed" or check.budget == "max_kl":
            excused = False
        elif check.budget == "min_sqnr":
            excused = excused_sqnr(check, search.errors.joined(final.errors))
        else:
            excused = excused_drop(check, searched.check)
        standings.append(replace(standing, check=replace(check, verdict="unsure")) if excused else standing)
    return replace(final, standings=tuple(standings))
