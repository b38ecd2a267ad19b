"""Takes the steps that change no output, one by one, for as long as a budget is missed. Each is measured."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property

from quantkit.device.forms import Form, Measurement, measurement_of
from quantkit.device.pieces import piece_widths
from quantkit.device.stretches import Striping, stripings
from quantkit.errors import listed
from quantkit.graph.memory import ARENA_ALIGNMENT, alive_at, item_bytes, needed_bytes, ram_bytes
from quantkit.graph.model import Model
from quantkit.plan.plan import Plan
from quantkit.recipe import Recipe
from quantkit.results.budgets import Saving
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.targets.finishing import finish_for_target
from quantkit.targets.target import Target

_log = logging.getLogger(__name__)

# If no stripes meet the budget, those within this share of the least RAM count as near as any, and the work decides.
_AS_NEAR = 0.01
# The estimate of a striping's RAM is seldom off by more than this share, so only those that come closer are measured.
_DOUBT = 0.02
# A tensor is blamed for a lack of RAM if it has this share of the largest one's size.
_LARGE = 0.25


@dataclass(frozen=True)
class Fit:
    """A model after those steps."""

    after: Measurement
    steps: tuple[Saving, ...]
    spare_ram: float
    """What is left of the budget; negative if that is missed, and infinite if there is none."""
    spare_size: float

    @property
    def met(self) -> bool:
        return self.spare_ram >= 0 and self.spare_size >= 0

    @cached_property
    def _short_places(self) -> list[int]:
        needs = needed_bytes(self.after.form.graph.subgraphs[0])
        return [place for place, need in enumerate(needs) if need > max(needs) + self.spare_ram]

    @cached_property
    def short_of_ram(self) -> set[str]:
        """The addresses of the ops that need more RAM than the budget leaves them."""
        ops = self.after.form.graph.subgraphs[0].ops
        return {at for place in self._short_places for _, _, at in ops[place].identities}

    @cached_property
    def crowding(self) -> set[str]:
        """Those of the ops that use the large, wide tensors alive there. A port of the model has an empty address."""
        main = self.after.form.graph.subgraphs[0]
        alive = {tensor for place in self._short_places for tensor in alive_at(main, place)}
        wide = {tensor: ram_bytes(tensor) for tensor in alive if item_bytes(tensor) > 1}
        alive = {tensor for tensor, size in wide.items() if size >= _LARGE * max(wide.values())}
        users = (op for op in main.ops if not alive.isdisjoint((*op.operands, *op.outputs)))
        ports = set() if alive.isdisjoint((*main.inputs, *main.outputs)) else {""}
        return ports | {at for op in users for _, _, at in op.identities}


@dataclass(frozen=True)
class Device:
    """A target with its budgets."""

    target: Target
    runner: Runner
    max_ram: int | None
    max_size: int | None
    """What the rest of a bundle leaves for this model."""

    @classmethod
    def of(cls, recipe: Recipe, runner: Runner, beside_bytes: int) -> "Device":
        return cls(target_of(recipe), runner, recipe.max_ram, recipe.max_size and recipe.max_size - beside_bytes)

    @property
    def has_budgets(self) -> bool:
        return self.max_ram is not None or self.max_size is not None

    def form_of(self, finished: Model, plan: Plan) -> Form:
        forms = (choice.weights for choice in plan.choices.values() if choice.weights)
        return Form(finished, table_bits=max((form.bits for form in forms if form.in_table), default=0))

    def form_of_copy(self, quantized: Model, plan: Plan) -> Form:
        finished = quantized.copy()
        finish_for_target(finished, self.target)
        return self.form_of(finished, plan)

    def trial(self, quantized: Model, plan: Plan) -> Fit:
        """For a model that a search weighs, which is left as it is. It saves all the size that it can."""
        steps = self._within_ram(self.form_of_copy(quantized, plan))
        if self.target.plans_arena and self.max_size is not None:
            steps.latest = self.measure(replace(steps.latest.form, has_names=False, has_bias_scales=False))
        return steps.fit

    def fit(self, form: Form) -> Fit:
        steps = self._within_ram(form)
        for step in (steps.strip_names, steps.strip_bias_scales):
            if self.target.plans_arena and steps.spare_size < 0:
                step()
        return steps.fit

    def _within_ram(self, form: Form) -> "_Steps":
        steps = _Steps(self, form)
        for step in (steps.reorder, steps.plan_memory, steps.split, steps.stripe):
            # The C header adds one alignment, for an arena that is not aligned.
            if self.target.plans_arena and steps.spare_ram < ARENA_ALIGNMENT:
                step()
        return steps

    def measure(self, form: Form) -> Measurement:
        asks_target = self.max_ram is not None or self.target.compiles
        return measurement_of(form, self.target, self.runner, asks_target, self.max_ram)


class _Steps:
    def __init__(self, device: Device, form: Form) -> None:
        self._device = device
        self.latest = device.measure(form)
        self.savings: list[Saving] = []
        if (vela := self.latest.deployment.vela) and vela.flags:
            saved = vela.usual_arena_bytes - _ram(self.latest)
            detail = f"Compile it with `vela {vela.flags}`"
            slowdown = 100 * (vela.cycles / max(vela.usual_cycles, 1) - 1)
            self.savings.append(Saving(step="compiler", detail=detail, ram_bytes=saved, added_work=slowdown))

    @property
    def spare_ram(self) -> float:
        return math.inf if self._device.max_ram is None else self._device.max_ram - _ram(self.latest)

    @property
    def spare_size(self) -> float:
        return math.inf if self._device.max_size is None else self._device.max_size - self.latest.size_bytes

    @property
    def fit(self) -> Fit:
        return Fit(self.latest, tuple(self.savings), self.spare_ram, self.spare_size)

    def _take(self, step: str, found: Measurement, detail: str, added_work: float = 0.0) -> None:
        ram_bytes = None if self._device.max_ram is None else _ram(self.latest) - _ram(found)
        size_bytes = self.latest.size_bytes - found.size_bytes
        _log.info("%s: %s bytes of RAM, and %d of flash.", step, found.ram_bytes, found.size_bytes)
        saving = Saving(step=step, detail=detail, ram_bytes=ram_bytes, size_bytes=size_bytes, added_work=added_work)
        self.savings.append(saving)
        self.latest = found

    def reorder(self) -> None:
        """Micro's own plan may hide the gain, so a better order is kept whatever that makes of it."""
        if form := self.latest.form.reordered():
            self._take("order", self._device.measure(form), "Branches run in another order")
        else:
            self._take("order", self.latest, "No other order needs less")

    def plan_memory(self) -> None:
        found = self._device.measure(replace(self.latest.form, is_planned=True))
        if _ram(found) < _ram(self.latest):
            self._take("memory plan", found, "The file gives each tensor its place")
        else:
            self._take("memory plan", self.latest, "Micro's own plan is as good")

    def split(self) -> None:
        form = replace(self.latest.form, is_planned=True)
        main = form.model.subgraphs[0]
        room = max(needed_bytes(main, form.scratch), default=0) + int(self.spare_ram)
        if widths := piece_widths(main, form.scratch, room):
            found = self._device.measure(form.in_pieces(widths))
            detail = f"{len(widths)} layer(s) unpack their weights a few channels at a time"
            self._take("pieces", found, detail, found.form.added_work(form))

    def stripe(self) -> None:
        form = replace(self.latest.form, is_planned=True)
        whole, *others = stripings(form.model.subgraphs[0], form.scratch)
        measured = {whole: self.latest}
        goal = (self._device.max_ram or 0) - ARENA_ALIGNMENT
        # What the estimates leave out is much the same for all, so the first measurement corrects them.
        unseen = _ram(self.latest) - whole.ram_bytes
        within_reach = max(goal, (1 + _AS_NEAR) * ([whole, *others][-1].ram_bytes + unseen))
        for striping in others:
            if striping.ram_bytes + unseen <= (1 + _DOUBT) * within_reach:
                measured[striping] = self._device.measure(replace(form, stretches=striping.stretches))
                if _ram(measured[striping]) <= goal:
                    break
        least = min(map(_ram, measured.values()))
        enough = max(goal, least) if least <= goal + ARENA_ALIGNMENT else (1 + _AS_NEAR) * least
        chosen = next(striping for striping, found in measured.items() if _ram(found) <= enough)
        self._take("stripes", measured[chosen], _described(chosen, form), measured[chosen].form.added_work(form))

    def strip_names(self) -> None:
        found = self._device.measure(replace(self.latest.form, has_names=False))
        self._take("names", found, "Inner tensors have no names, and the metadata is gone")

    def strip_bias_scales(self) -> None:
        found = self._device.measure(replace(self.latest.form, has_bias_scales=False))
        if found.size_bytes < self.latest.size_bytes:
            self._take("bias scales", found, "Convolutions' biases have no scales, so XNNPACK no longer takes them")


def _ram(measurement: Measurement) -> int:
    assert measurement.ram_bytes is not None, "check_measurable lets no model through whose arena is unknown"
    return measurement.ram_bytes


def _described(striping: Striping, form: Form) -> str:
    ops = form.model.subgraphs[0].ops
    parts = [
        f"{ops[first].key} to {ops[last].key} in {grid.rows} by {grid.columns}"
        for first, last, grid in striping.stretches
    ]
    return f"Ops {listed(parts, 4)}" if parts else "None would lower the peak by more than their own ops take"
