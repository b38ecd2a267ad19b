"""The search space: the precision changes that are open to each op, and the recipe that a set of them gives."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import NamedTuple

from quantkit.algorithms.algorithm import Candidate
from quantkit.graph.model import Op
from quantkit.ops import recurrent
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CASTS
from quantkit.plan.requests import insists_on_integers, io_type, requests_of
from quantkit.plan.weight_formats import large_constants
from quantkit.recipe import INTEGER_SCHEMES, Recipe, Rule
from quantkit.targets.catalog import target_of
from quantkit.tasks.calibrated import Calibrated


class ChangeKind(IntEnum):
    WEIGHTS_3_BITS = auto()
    WEIGHTS_4_BITS = auto()
    WEIGHTS_8_BITS = auto()
    ACTIVATIONS = auto()
    """To float, or to int16 where float is not an option."""
    FLOAT_WEIGHTS = auto()
    INTERFACE = auto()
    """The model's integer inputs and outputs become int16."""
    DYNAMIC = auto()
    """The dense layers that were raised to weight-only become dynamic, which is quicker and less exact."""


class PrecisionChange(NamedTuple):
    at: str
    """The op's key, or empty for a change to the whole model."""
    kind: ChangeKind


WIDE_INTERFACE = PrecisionChange("", ChangeKind.INTERFACE)
DYNAMIC_DENSE = PrecisionChange("", ChangeKind.DYNAMIC)
WIDER_ACTIVATIONS = (ChangeKind.ACTIVATIONS, ChangeKind.INTERFACE)
_WEIGHT_BITS = {3: ChangeKind.WEIGHTS_3_BITS, 4: ChangeKind.WEIGHTS_4_BITS, 8: ChangeKind.WEIGHTS_8_BITS}

State = frozenset[PrecisionChange]
"""A point of the search space, as its changes from the starting model."""


def raised_ops(state: State) -> set[str]:
    return {change.at for change in state if change.at}


@dataclass(frozen=True, kw_only=True)
class Freedom:
    """The kinds of change that a search may make. What a rule of the user's settles is never changed."""

    precisions: bool = True
    layers: bool = True
    """Whether the precisions that may change include those of dense layers and convolutions."""
    weights: bool = True
    interface: bool = False


@dataclass(frozen=True)
class Setting:
    precision: str
    bits: int | None
    """Of its weights; None if it has none that are integers."""


class SearchSpace:
    """The changes that are open to each op, counted from the model that the recipe gives as it stands."""

    def __init__(self, calibrated: Calibrated, start: Candidate, freedom: Freedom) -> None:
        recipe = start.recipe
        self._recipe = recipe
        self.target = target_of(recipe)
        self.io = io_type(recipe)
        self.keeps_integers = insists_on_integers(recipe)
        # Only a default may change. A type or a range that the user gave is what the application relies on.
        self.may_widen_interface = freedom.interface and self.io == "int8" and not (recipe.io or recipe.input_range)
        planned = {op.key: op for op in start.planner.model.ops() if op.key in start.plan.choices}
        self._addresses = calibrated.task.tunable(start.planner.model, calibrated.model)
        self.ops = {key: planned[key] for key in self._addresses if key in planned}
        freedom = replace(freedom, precisions=freedom.precisions and calibrated.task.tunes_activations)
        self.start = _settings(start, recipe)

        self._made_from: dict[str, set[str]] = defaultdict(set)
        for key, op in self.ops.items():
            for _, _, at in op.identities:
                self._made_from[at].add(key)

        asked = requests_of(start.planner.model, recipe)
        requests = {op.key: request for op, request in asked.items() if op.key in self.ops and self.addresses(op.key)}
        self._asked_bits = {key: request.weight_bits for key, request in requests.items()}
        self._free_bits = {key for key, r in requests.items() if freedom.weights and "weight_bits" not in r.by_rule}
        self._free = {key for key, r in requests.items() if freedom.precisions and "precision" not in r.by_rule}
        if not freedom.layers:
            self._free = {key for key in self._free if not has_weights(self.ops[key])}
        if self.keeps_integers:
            addresses = sorted({at for key in self._free for at in self.addresses(key)})
            all_wide = self._with([Rule(at=at, precision="int16") for at in addresses])
            wide = start.planner.preview(all_wide)
            self._free = {key for key in self._free if wide[key].precision == "int16" != self.start[key].precision}

    def addresses(self, key: str) -> tuple[str, ...]:
        """The addresses in the source model that rules must name to raise this op."""
        return self._addresses[key]

    def _with(self, rules: Iterable[Rule]) -> Recipe:
        return replace(self._recipe, rules=(*self._recipe.rules, *rules))

    def wide_activations(self, ops: Iterable[Op]) -> State | None:
        """What it takes for all of these ops to stop rounding activations coarsely; None if that cannot be."""
        narrow = ("int8",) if self.keeps_integers else INTEGER_SCHEMES
        own = {op.key for op in ops if op.kind not in CASTS and self.start[op.key].precision in narrow}
        if not own <= self._free:
            return None
        # A rule for an op that was rewritten as several raises them all.
        alike = {other for key in own for at in self.addresses(key) for other in self._made_from[at]}
        keys = own | {key for key in alike if self.start[key].precision in narrow}
        return State(PrecisionChange(key, ChangeKind.ACTIVATIONS) for key in keys) if keys <= self._free else None

    def exact_inputs(self, op: Op) -> State | None:
        """What it takes for a layer that starts as dynamic to stop rounding its input; None if that cannot be."""
        return State([PrecisionChange(op.key, ChangeKind.ACTIVATIONS)]) if op.key in self._free else None

    def wider_weights(self, op: Op) -> dict[int | None, State]:
        """The widths that its weights can go up to, in order and with None for float, and what each takes."""
        if op.key not in self._free_bits:
            return {}
        start = self.start[op.key]
        steps: dict[int | None, State] = {}
        taken = State()
        for bits, kind in _WEIGHT_BITS.items():
            if start.bits and start.bits < bits and bits in self.target.widths:
                taken |= {PrecisionChange(op.key, kind)}
                steps[bits] = taken
        if not self.keeps_integers and op.key in self._free:
            steps[None] = taken | {
                PrecisionChange(op.key, ChangeKind.ACTIVATIONS),
                PrecisionChange(op.key, ChangeKind.FLOAT_WEIGHTS),
            }
        return steps

    def setting(self, key: str, state: State) -> Setting:
        start = self.start[key]
        bits = max((bits for bits, kind in _WEIGHT_BITS.items() if (key, kind) in state), default=start.bits)
        if (key, ChangeKind.FLOAT_WEIGHTS) in state:
            return Setting("float", None)
        if (key, ChangeKind.ACTIVATIONS) not in state:
            return Setting(start.precision, bits)
        if self.keeps_integers:
            return Setting("int16", bits)
        if not has_weights(self.ops[key]):
            return Setting("float", None)
        # Only dense layers have a dynamic kernel that is both fast and finer than static int8.
        may_be_dynamic = self.ops[key].kind == "FULLY_CONNECTED" and start.precision in INTEGER_SCHEMES
        return Setting("dynamic" if may_be_dynamic and DYNAMIC_DENSE in state else "weight-only", bits or 8)

    def recipe(self, state: State, notes: Mapping[str, str] | None = None) -> Recipe:
        """The recipe with a rule for each raised op. `notes` go into those rules, by their address."""
        raised = raised_ops(state)
        rules: dict[str, Rule] = {}
        for key in (key for key in self.ops if key in raised):
            setting = self.setting(key, state)
            bits = setting.bits if setting.bits != self._asked_bits[key] else None
            precision = setting.precision if (key, ChangeKind.ACTIVATIONS) in state else None
            for at in self.addresses(key):
                # Several ops may be made from one source op. The one that kept its key decides the rule.
                if at == key or at not in rules:
                    rules[at] = Rule(at=at, precision=precision, weight_bits=bits, note=(notes or {}).get(at))
        recipe = self._with(rules.values())
        return replace(recipe, io="int16") if WIDE_INTERFACE in state else recipe


def _settings(start: Candidate, recipe: Recipe) -> dict[str, Setting]:
    choices = start.plan.choices
    settings = {key: Setting(c.precision, c.weights.bits if c.weights else None) for key, c in choices.items()}
    # A loop with one float slot is listed as float, but its other slots can still be raised.
    for node, dtype in start.planner.precisions(recipe).dtypes.items():
        settings |= {op.key: replace(settings[op.key], precision=dtype) for op in node.ops if op.key in settings}
    return settings


def has_weights(op: Op) -> bool:
    return bool(layer_of(op) or (op.kind in recurrent.FUSED and large_constants(op, None, "weight-only")))
