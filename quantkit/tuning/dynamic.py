"""The dynamic scheme as the rival of a rescue that left most of the arithmetic in float."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from quantkit.algorithms.algorithm import Candidate
from quantkit.errors import QuantkitError
from quantkit.plan.planner import Planner
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.plan.work import arithmetic_share
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.results.model import MOSTLY_INTEGER
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.search import FullEvaluation, Search

logger = logging.getLogger(__name__)

# Between two files that both reach the goal, a decibel more is worth a tenth of one that falls short, up to so many.
_SURPLUS_WORTH = 0.1
_MAX_SURPLUS_DB = 20.0
# Fitting a dynamic model's 8-bit weights seldom gains more.
_MOST_FROM_A_FIT_DB = 6.0
# A model of one scheme is the simpler, so it wins a near tie.
_NEAR_TIE_DB = 0.1


def is_mostly_float(model: FullEvaluation) -> bool:
    share = arithmetic_share(model.candidate.planner.model, model.candidate.plan.choices, INTEGER_SCHEMES)
    return bool(model.state) and share is not None and share < MOSTLY_INTEGER


@dataclass(frozen=True)
class DynamicRival:
    search: Search
    calibrated: Calibrated
    """The model as that scheme prepares it."""
    evaluate: Callable[[Candidate], FullEvaluation]

    @classmethod
    def of(
        cls, search: Search, chosen: FullEvaluation, evaluate: Callable[[Candidate], FullEvaluation]
    ) -> "DynamicRival | None":
        """None if it is not needed or not allowed, or if it is too far behind for a fit to be worth the time."""
        if not is_mostly_float(chosen) or not _is_allowed(search.calibrated):
            return None
        other = search.calibrated.with_scheme("dynamic")
        rival = cls(search, other, evaluate)
        try:
            candidate = Candidate.planned(Planner(other.model, {}), other.task.recipe, "minmax")
            refuse_if_unmet(candidate.planner, candidate.plan, other.adviser(candidate.recipe))
            unfitted = evaluate(candidate)
        except QuantkitError as refusal:
            logger.info("The dynamic scheme is no option: %s", refusal)
            return None
        logger.info("The dynamic scheme gives %.1f dB with nearest rounding.", search.db(unfitted))
        at_best = replace(unfitted, slack_db=unfitted.slack_db + _MOST_FROM_A_FIT_DB)
        return rival if rival._beats(at_best, chosen) else None

    def if_better_than(self, chosen: FullEvaluation) -> FullEvaluation | None:
        """Makes the dynamic model in full."""
        model = self.evaluate(self.calibrated.quantized(replace(self.calibrated.task.recipe, rescue=False)))
        device = self.calibrated.device
        has_room = not device.has_budgets or device.trial(model.candidate.quantized, model.candidate.plan).met
        return model if has_room and self._beats(model, chosen) else None

    def _beats(self, dynamic: FullEvaluation, chosen: FullEvaluation) -> bool:
        return self._worth(dynamic) > self._worth(chosen) - _NEAR_TIE_DB

    def _worth(self, model: FullEvaluation) -> float:
        surplus_db = min(max(model.slack_db, 0), _MAX_SURPLUS_DB)
        cost = self.search.costs.of_model(model.candidate, model.size_bytes)
        return self.search.worth(model.slack_db, cost) + _SURPLUS_WORTH * surplus_db


def _is_allowed(calibrated: Calibrated) -> bool:
    """Not if the target, the interface or a rule of the user's needs integer activations."""
    recipe = calibrated.task.recipe
    by_rule = any(rule.precision in INTEGER_SCHEMES for rule in recipe.rules)
    is_open = bool(calibrated.adviser(recipe).open({"scheme": "dynamic"}))
    return recipe.scheme == "int8" and is_open and not by_rule
