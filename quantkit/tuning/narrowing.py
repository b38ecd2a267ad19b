"""Meets a budget of size with narrower weights, once the steps that change no output have fallen short.

All layers go down to the widest form that fits. The search then spends the bytes that are left on the layers whose
rounding does most harm.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantkit.algorithms.algorithm import Candidate
from quantkit.device.budgets import Fit
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.closeness import measure_of
from quantkit.evaluation.measures import DAMAGED_DB
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.recipe import Recipe, Rule
from quantkit.results.budgets import Saving
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.clock import Clock
from quantkit.tuning.search import FullEvaluation, Search, SearchSettings
from quantkit.tuning.space import Freedom

# The held-out samples are few, so others join in.
_MAX_SAMPLES = 96
# The search fills the size in one step, and takes another only if its estimate of the bytes was off.
_ROUNDS = 2


@dataclass(frozen=True)
class Narrowed:
    """What the summary says of narrower weights."""

    steps: tuple[Saving, ...] = ()
    remark: str = ""
    """If the budget is out of reach, what narrower weights would do for it, as a sentence."""


@dataclass(frozen=True)
class Narrowing:
    calibrated: Calibrated
    """Its task has the recipe of `start`."""
    start: Candidate
    wide: Candidate
    """The model as it was asked for. If that is `start` too, nothing was narrowed."""
    remark: str = ""

    @property
    def is_narrower(self) -> bool:
        return self.start is not self.wide

    def outcome(self, chosen: Candidate) -> Narrowed:
        """For the model that was chosen in the end. Its cost is measured on the samples that were set aside."""
        if not self.is_narrower:
            return Narrowed(remark=self.remark)
        device, checking = self.calibrated.device, self.calibrated.checking
        before, after = (device.measure(device.form_of_copy(one.quantized, one.plan)) for one in (self.wide, chosen))
        wide, narrow = (checking.evaluate(one.quantized).errors.by_task for one in (self.wide, chosen))
        widths = Counter(choice.weights.bits for choice in chosen.plan.choices.values() if choice.weights)
        layers = listed(f"{count} of {bits} bits" for bits, count in sorted(widths.items()))
        first, second = (measure_of(losses, narrow.worst_smooth) for losses in (wide, narrow))
        change = f"{first.title} went from {first.value_text(first.value)} to {second.value_text(second.value)}"
        saving = Saving(
            step="narrow weights",
            detail=f"Layers: {layers}. {change}",
            ram_bytes=before.ram_bytes and after.ram_bytes and before.ram_bytes - after.ram_bytes,
            size_bytes=before.size_bytes - after.size_bytes,
            # Micro unpacks narrow weights in every call.
            added_work=after.form.added_work(before.form) if device.target.plans_arena else 0.0,
            lost_db=wide.db - narrow.db,
        )
        return Narrowed((saving,), self.remark)


def narrowing_of(calibrated: Calibrated, wide: Candidate) -> Narrowing:
    """The widest start that meets the size. If none does, it is one width down, unless that is damaged."""
    as_it_is = Narrowing(calibrated, wide, wide)
    if calibrated.device.max_size is None or (fit := _fit(calibrated, wide)).spare_size >= 0:
        return as_it_is
    if obstacle := _obstacle(calibrated, wide):
        return replace(as_it_is, remark=obstacle)
    options = []
    for recipe, planned in _narrower(calibrated, wide, keeps_ram=fit.spare_ram >= 0):
        options.append((recipe, planned))
        if planned.spare_size >= 0:
            made = _made(calibrated, recipe, wide)
            if _fit(calibrated, made.start).spare_size >= 0:
                return made
    if not options:
        return replace(as_it_is, remark="The target, the scheme or the rules allow no narrower weights.")
    narrowest, least = options[-1]
    least_bytes = least.after.size_bytes + calibrated.task.source.beside_bytes
    remark = f"Even with {narrowest.weight_bits}-bit weights it would have {least_bytes} bytes."
    if pinned := len(narrowest.rules) - len(wide.recipe.rules):
        remark += f" --max-ram keeps {pinned} layer(s) in 8 bits, since it leaves no room to unpack them."
    # Fewer bits than these cost much accuracy, and would miss the budget all the same.
    made = _made(calibrated, options[0][0], wide)
    is_sound = calibrated.evaluator.evaluate(made.start.quantized).errors.by_task.db >= DAMAGED_DB
    return replace(made if is_sound else as_it_is, remark=remark)


def _fit(calibrated: Calibrated, candidate: Candidate) -> Fit:
    return calibrated.device.trial(candidate.quantized, candidate.plan)


def _obstacle(calibrated: Calibrated, wide: Candidate) -> str:
    advice = calibrated.adviser(wide.recipe).advice
    if wide.recipe.weight_bits < 8:
        return f"No weights get fewer bits than --weight-bits {wide.recipe.weight_bits} names."
    if not len(calibrated.samples.held):
        return "Which layers can bear fewer bits is found on samples." + advice("--data", {"weight_bits": 4})
    if any(node.layer and not node.layer.weights.is_float for node in wide.planner.network.nodes):
        return "Some weights came quantized, and are not rounded again unasked." + advice({"weight_bits": 4})
    return ""


def _narrower(calibrated: Calibrated, wide: Candidate, keeps_ram: bool) -> Iterator[tuple[Recipe, Fit]]:
    """The recipe for each width that is possible, the widest first, and how it would fit. No weight is fitted yet."""
    if wide.recipe.scheme == "float16":
        return
    for bits in (bits for bits in reversed(calibrated.device.target.widths) if bits < 8):
        try:
            planned = Candidate.planned(wide.planner, replace(wide.recipe, weight_bits=bits), wide.range_method)
            refuse_if_unmet(planned.planner, planned.plan, calibrated.adviser(planned.recipe))
        except QuantkitError:
            continue
        fit = _fit(calibrated, planned)
        # Micro unpacks narrow weights into the arena for each call, so layers that have no room for that stay wide.
        while keeps_ram and fit.spare_ram < 0 and (rules := _kept_wide(calibrated, planned, fit)):
            recipe = replace(planned.recipe, rules=(*planned.recipe.rules, *rules))
            planned = Candidate.planned(wide.planner, recipe, wide.range_method)
            fit = _fit(calibrated, planned)
        yield planned.recipe, fit


def _kept_wide(calibrated: Calibrated, planned: Candidate, fit: Fit) -> list[Rule]:
    known = {op.key for op in calibrated.model.ops()}
    narrow = [key for key, one in planned.plan.choices.items() if key in known and one.weights and one.weights.bits < 8]
    note = "Unpacking narrower weights would take too much RAM."
    return [Rule(at=key, weight_bits=8, note=note) for key in narrow if key in fit.short_of_ram]


def _made(calibrated: Calibrated, recipe: Recipe, wide: Candidate) -> Narrowing:
    own = replace(calibrated, task=replace(calibrated.task, recipe=recipe))
    return Narrowing(own, own.quantized(recipe), wide)


def filled(calibrated: Calibrated, start: Candidate) -> Candidate:
    """The most accurate model that wider weights give within the budgets. Its recipe makes it again with no search."""
    samples = calibrated.samples.kept[:_MAX_SAMPLES]
    evaluator = calibrated.evaluator.on(samples)

    def evaluate(candidate: Candidate) -> FullEvaluation:
        evaluation = evaluator.evaluate(candidate.quantized)
        return FullEvaluation(candidate, evaluation.errors, evaluation.size_bytes, slack_db=0.0)

    settings = SearchSettings(freedom=Freedom(precisions=False), max_rounds=_ROUNDS)
    search = Search(calibrated, evaluate(start), samples, evaluate, settings, Clock(None))
    with search.showing_progress("Choosing widths"):
        chosen = search.best(math.inf).candidate
    return replace(chosen, recipe=replace(chosen.recipe, rescue=False))
