"""Rescues a model that came out ruined: `tune`'s search, with a default budget and a fixed amount of work."""

import logging
import math
from dataclasses import replace

from quantkit.algorithms.algorithm import Candidate
from quantkit.data.splits import ENOUGH_TO_SEARCH
from quantkit.evaluation.errors import Errors
from quantkit.plan.reasons import Reason
from quantkit.progress import progress_bar
from quantkit.recipe import MIXED
from quantkit.results.model import Rescue
from quantkit.spelling import spelled
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.margins import sqnr_margin_db
from quantkit.tuning.regions import describe_regions, name_limit
from quantkit.tuning.search import FullEvaluation, Search, SearchSettings
from quantkit.tuning.space import WIDE_INTERFACE, Freedom

logger = logging.getLogger(__name__)

# Under this, task accuracy is often lost. Above it, a model that is all integers is left so.
RUINED_DB = 15.0
# The goal for a ruined model. It is well above that mark, so that the result is not borderline on other samples.
SOUND_DB = 20.0
# A model that has a wide region anyway pays little for moving that region's edges.
WIDE_REGION_DB = 25.0
# The decibels that one unit of cost must gain. Raising every op costs about 0.7, and so must gain 7 dB.
_DB_PER_COST = 10.0
# Fewer than 8 bits are asked for to save space. Wider weights for the layers that need them may add this share.
_MAX_GROWTH = 0.125
# The user did not ask for a search, so it does about half of the work of `tune`'s.
_QUICK_SEARCH = SearchSettings(max_rounds=3, rounds_to_save=1, sensitivity_work=4e11)


def rescue(calibrated: Calibrated, start: Candidate) -> tuple[Candidate, Rescue | None]:
    """The model to deliver, with a recipe that makes it. If it needs no rescue, that costs nothing."""
    if (goal := _goal(calibrated, start)) is None:
        return start, None
    samples = calibrated.samples.kept[:ENOUGH_TO_SEARCH]
    evaluator = calibrated.evaluator.on(samples)

    def evaluate(candidate: Candidate) -> FullEvaluation:
        evaluation = evaluator.evaluate(candidate.quantized)
        errors = evaluation.errors.against_variation()
        # The samples that weights were fitted to may flatter the model, so the held-out ones must also pass alone.
        sqnr_db = min(errors.sqnr_db, errors[: len(calibrated.samples.held)].sqnr_db)
        return FullEvaluation(candidate, errors, evaluation.size_bytes, sqnr_db - sqnr_margin_db(errors) - goal)

    first = evaluate(start)
    # The held-out samples are few, and two hard ones can decide their figure. So all samples must confirm it.
    if not _is_below_mark(first.errors, goal):
        logger.info("All the samples together give %.1f dB, so there is no rescue.", first.sqnr_db)
        return start, None

    logger.info("The worst part is at %.1f dB. Searching for regions to raise, to reach %g dB.", first.sqnr_db, goal)
    with progress_bar("Rescuing", None, evaluator.runner.progress, "trials") as advance:
        search = Search(calibrated, first, samples, evaluate, _search_settings(first), Clock(None), advance)
        chosen = search.best()
        regions = describe_regions(search, chosen)
    reached = chosen.sqnr_db >= goal
    result = Rescue(
        goal_db=goal,
        before_db=first.sqnr_db,
        after_db=chosen.sqnr_db,
        regions=regions,
        widened_io=WIDE_INTERFACE in chosen.state,
        limit="" if reached else spelled(name_limit(search, chosen, goal)),
    )
    if not chosen.state:
        return start, result
    notes = {at: f"Rescue, region {n}: {region.effect}." for n, region in enumerate(regions, 1) for at in region.at}
    # With the regions written down as rules, the recipe makes this model without searching again.
    recipe = replace(search.space.recipe(chosen.state, notes), rescue=False)
    return replace(chosen.candidate, recipe=recipe), result


def _goal(calibrated: Calibrated, start: Candidate) -> float | None:
    """The SQNR to search for, or None if the model is to stay as it is."""
    recipe = start.recipe
    insists_on_int8 = recipe.integer_only and recipe.scheme == "int8"
    if start.errors is None or not calibrated.task.efforts[recipe.effort].rescues:
        return None
    if not recipe.rescue or insists_on_int8:
        return None
    goal = WIDE_REGION_DB if _computes_wide(start) else SOUND_DB
    return goal if _is_below_mark(start.errors.against_variation(), goal) else None


def _computes_wide(start: Candidate) -> bool:
    """Whether it has a float or int16 region, other than one that only joins or post-processes the outputs."""
    network = start.planner.network
    last_ops = {node.op.key for node in network.nodes if not network.after(node)}
    at_the_end = {key for key in last_ops if (c := start.plan.choices.get(key)) and c.reason is Reason.CUSTOM_OP}
    inner = {
        key: choice
        for key, choice in start.plan.choices.items()
        if key not in at_the_end and choice.reason is not Reason.UNEVEN_PARTS
    }
    return replace(start.plan, choices=inner).has_wide_region


def _is_below_mark(errors: Errors, goal: float) -> bool:
    mark = RUINED_DB if goal == SOUND_DB else goal
    return errors.sqnr_db < mark or bool(errors.collapsed.any())


def _search_settings(first: FullEvaluation) -> SearchSettings:
    # The mixed scheme promises int8 layers, and gives that up only to save a ruined model.
    keeps_layers = first.candidate.recipe.scheme == MIXED and not _is_below_mark(first.errors, SOUND_DB)
    return replace(
        _QUICK_SEARCH,
        freedom=Freedom(layers=not keeps_layers, weights=not keeps_layers, interface=True),
        max_size=first.size_bytes * (1 + _MAX_GROWTH) if first.candidate.recipe.weight_bits < 8 else math.inf,
        db_per_cost=_DB_PER_COST,
    )
