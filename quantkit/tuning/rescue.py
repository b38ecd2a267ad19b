"""What `quantize` does for a model that falls short by its task's measures.

1. If light ops at its ends make much of the error, it raises those, which is nearly free.
2. If the model is ruined, it runs `tune`'s search, with a default budget and at most twice the work of the run so far.
3. If that leaves under half of the arithmetic in integers, it measures the dynamic scheme too, and takes the better.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from quantkit.algorithms.algorithm import Candidate
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.measures import CLOSE_DB, DAMAGED_DB
from quantkit.kernels.measures import worst_db
from quantkit.plan.reasons import Reason
from quantkit.recipe import MIXED
from quantkit.results.model import Region
from quantkit.spelling import spelled
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.dynamic import DynamicRival, is_mostly_float
from quantkit.tuning.ends import harmful_ends
from quantkit.tuning.importance import calls_in
from quantkit.tuning.margins import MAX_MARGIN_DB
from quantkit.tuning.regions import describe_regions, name_limit
from quantkit.tuning.search import FullEvaluation, Search, SearchSettings
from quantkit.tuning.sensitivities import RoundingSensitivity
from quantkit.tuning.space import WIDE_INTERFACE, Freedom, State
from quantkit.tuning.work import SearchWork

logger = logging.getLogger(__name__)

# The goal for a ruined model. It is well above the mark of damage, so that other samples do not find it borderline.
SOUND_DB = 20.0
# The decibels that one unit of cost must gain. Raising every op costs about 0.7, and so must gain 7 dB.
_DB_PER_COST = 10.0
# Fewer than 8 bits are asked for to save space. Wider weights for the layers that need them may add this share.
_MAX_GROWTH = 0.125
# A model that has come this far is not worth the time of making another.
_ENOUGH_DB = 18.0
# The held-out samples are few, so others confirm what those show.
_MAX_SAMPLES = 96
# As shares of the work of a run with no rescue. Two more models take the rest of twice that work.
_RANKING_SHARE = 0.3
_PROXY_SHARE = 0.15
_MODELS = 2
# Of a tiny model it may make more, since starting the program took longer than they do.
_TINY_MODELS = 4
_DYNAMIC_FALLS_SHORT = "The limit is the rounding in dynamic layers. Try --scheme weight-only, or --scheme float16."


@dataclass(frozen=True, kw_only=True)
class Rescued:
    """The model to deliver. Its recipe makes it again without a search."""

    calibrated: Calibrated
    """What it was made from, which for another scheme is another float model."""
    candidate: Candidate
    goal_db: float
    regions: tuple[Region, ...] = ()
    widened_io: bool = False
    limit: str = ""


def obstacle(calibrated: Calibrated, start: Candidate) -> str:
    """Why there can be no rescue, as a clause. It is empty if there can."""
    recipe = start.recipe
    if not all(effort.rescues for effort in calibrated.task.efforts.values()):
        return "a language model gets none. `quantkit tune --max-kl` gives more bits to the layers that need them"
    if not recipe.rescue:
        return "--no-rescue, or the recipe, turns it off"
    if recipe.integer_only and recipe.scheme == "int8":
        return "--integer-only means int8 throughout. Under --scheme mixed it could use int16"
    if recipe.effort == "fast":
        return "--effort fast has none"
    if start.errors is None:
        return "there were too few samples to search with"
    device = calibrated.device
    is_too_large = device.has_budgets and not device.trial(start.quantized, start.plan).met
    return "the model misses its budget as it is, and raising ops would make it larger" if is_too_large else ""


def rescue(calibrated: Calibrated, start: Candidate, fills_size: bool = False) -> Rescued | None:
    """None if the model is to stay as it is. One that is close by its task pays nothing.

    `fills_size` says that the weights are narrow only for a budget of size, all of which is spent on them afterwards.
    """
    if start.errors is None:
        return None
    # A model that has a wide region anyway pays little for moving that region's edges, so more is asked of it.
    mark, goal = (SOUND_DB, CLOSE_DB) if _computes_wide(start) else (DAMAGED_DB, SOUND_DB)
    held = start.errors.by_task
    in_doubt = _is_under(start.errors, mark + held.margin_db)
    if (not in_doubt and held.db >= CLOSE_DB) or obstacle(calibrated, start):
        return None
    samples = calibrated.samples.kept[:_MAX_SAMPLES] if in_doubt else calibrated.samples.held
    evaluator = calibrated.evaluator.on(samples) if in_doubt else calibrated.evaluator

    def evaluate(candidate: Candidate) -> FullEvaluation:
        evaluation = evaluator.evaluate(candidate.quantized)
        errors = evaluation.errors
        # The samples that weights were fitted to may flatter the model, so the held-out ones must also pass alone.
        unfitted = errors[: len(calibrated.samples.held)].by_task
        margin_db = MAX_MARGIN_DB if unfitted.low_db is None else min(errors.by_task.margin_db, MAX_MARGIN_DB)
        slack_db = min(errors.by_task.db, unfitted.db) - margin_db - goal
        return FullEvaluation(candidate, errors, evaluation.size_bytes, slack_db)

    first = evaluate(start)
    logger.info("By its task, the model is at %.1f dB on %d samples.", first.errors.by_task.db, len(samples))
    work = SearchWork(calibrated, calls_in(samples))
    settings = _search_settings(first, goal, work)
    settings = replace(settings, max_size=math.inf) if fills_size else settings
    search = Search(calibrated, first, samples, evaluate, settings, Clock(None))
    # Samples flatter the few bits that were fitted to them, and a few wider layers cost little. So doubt is enough.
    needs_bits = in_doubt and start.recipe.weight_bits < 8 and first.slack_db < 0 and not fills_size
    if needs_bits or _is_under(first.errors, mark):
        return _from_ruin(search, evaluate, goal, _TINY_MODELS if work.is_slight else _MODELS)
    # For an integer target, a model that is all int8 suits more tools, so only ruin takes that from it.
    if (search.space.keeps_integers and start.recipe.scheme != MIXED) or not (ends := harmful_ends(search)):
        return None
    with search.showing_progress("Rescuing", ranks=False):
        raised = search.in_full(_needs_of(ends))
    is_better = raised.errors.by_task.mean_ratio < first.errors.by_task.mean_ratio
    return _rescued(search, raised, ends, goal) if is_better and search.has_room_for(raised.state) else None


def _from_ruin(search: Search, evaluate: Callable[[Candidate], FullEvaluation], goal: float, models: int) -> Rescued:
    """It may make so many models in full."""
    ends = harmful_ends(search)
    search.base = _needs_of(ends)
    left = search.start.errors.by_task.ratios - sum(end.ratios for end in ends)
    ends_may_do = bool(ends) and worst_db(left) >= _ENOUGH_DB
    with search.showing_progress("Rescuing", ranks=not ends_may_do):
        if ends_may_do and _is_enough(raised := search.in_full(search.base)) and search.has_room_for(raised.state):
            return _rescued(search, raised, ends, goal)
        chosen = search.best()
        rival = DynamicRival.of(search, chosen, evaluate)
        for _ in range(models - ends_may_do - 1 - bool(rival)):
            # A large model is made again only to mend one that falls far short, or to bring layers back from float.
            has_slack_to_save = chosen.slack_db > 0 and is_mostly_float(chosen)
            if models == _TINY_MODELS or has_slack_to_save or _is_under(chosen.errors, _ENOUGH_DB):
                chosen = search.best()
        if rival and is_mostly_float(chosen) and (dynamic := rival.if_better_than(chosen)):
            limit = spelled(_DYNAMIC_FALLS_SHORT) if search.db(dynamic) < _ENOUGH_DB else ""
            return Rescued(calibrated=rival.calibrated, candidate=dynamic.candidate, goal_db=goal, limit=limit)
    limit = spelled(name_limit(search, chosen, goal)) if search.db(chosen) < _ENOUGH_DB else ""
    return _rescued(search, chosen, search.sensitivities, goal, limit)


def _needs_of(ends: list[RoundingSensitivity]) -> State:
    return State().union(*(end.needs for end in ends if end.needs))


def _rescued(
    search: Search, chosen: FullEvaluation, causes: list[RoundingSensitivity], goal: float, limit: str = ""
) -> Rescued:
    regions = describe_regions(search, chosen, causes)
    candidate = chosen.candidate
    if chosen.state:
        notes = {at: f"Rescue, region {n}: {one.effect}." for n, one in enumerate(regions, 1) for at in one.at}
        candidate = replace(candidate, recipe=replace(search.space.recipe(chosen.state, notes), rescue=False))
    return Rescued(
        calibrated=search.calibrated,
        candidate=candidate,
        goal_db=goal,
        regions=regions,
        widened_io=WIDE_INTERFACE in chosen.state,
        limit=limit,
    )


def _is_under(errors: Errors, mark_db: float) -> bool:
    return errors.by_task.db < mark_db or bool(errors.collapsed.any())


def _is_enough(model: FullEvaluation) -> bool:
    """Nothing says how much noise a plain signal can bear, so that must reach the goal."""
    is_measured = bool(model.errors.parts.answers)
    return model.slack_db >= 0 or (is_measured and not _is_under(model.errors, _ENOUGH_DB))


def _computes_wide(start: Candidate) -> bool:
    """Whether it has a float or int16 region, other than one that only joins or post-processes the outputs."""
    network = start.planner.network
    last_ops = {node.op.key for node in network.nodes if not network.after(node)}
    at_the_end = {key for key in last_ops if (c := start.plan.choices.get(key)) and c.reason is Reason.CUSTOM_OP}
    inner = {
        key: choice
        for key, choice in start.plan.choices.items()
        if key not in at_the_end and choice.reason not in (Reason.UNEVEN_PARTS, Reason.DECODING)
    }
    return replace(start.plan, choices=inner).has_wide_region


def _search_settings(first: FullEvaluation, goal: float, work: SearchWork) -> SearchSettings:
    recipe = first.candidate.recipe
    # The mixed scheme promises int8 layers, and gives that up only to save a damaged model.
    keeps_layers = recipe.scheme == MIXED and not _is_under(first.errors, DAMAGED_DB)
    return SearchSettings(
        freedom=Freedom(layers=not keeps_layers, weights=not keeps_layers, interface=True),
        max_size=first.size_bytes * (1 + _MAX_GROWTH) if recipe.weight_bits < 8 else math.inf,
        db_per_cost=_DB_PER_COST,
        damaged_under_db=goal + MAX_MARGIN_DB - DAMAGED_DB,
        weights_at_fault_db=goal,
        max_rounds=1,
        sensitivity_work=_RANKING_SHARE * work.without_search,
        proxy_work=_PROXY_SHARE * work.without_search,
    )
