"""What the search may change about each op, and the rules that say so."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantkit.algorithms.algorithm import Candidate
from quantkit.graph.model import Op
from quantkit.job import Job
from quantkit.ops import recurrent
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CASTS
from quantkit.plan.requests import io_type, requests_of
from quantkit.plan.weights import large_constants
from quantkit.recipe import INTEGER_SCHEMES, Recipe, Rule
from quantkit.targets.catalog import target_of

ACTIVATIONS, FLOAT_WEIGHTS, DYNAMIC = "activations", "float weights", "dynamic"
BITS = {4: "4-bit weights", 8: "8-bit weights"}


class Upgrade(NamedTuple):
    at: str
    kind: str
    """DYNAMIC is a step back: it makes a layer with float activations round them at each call."""


State = frozenset[Upgrade]


@dataclass(frozen=True)
class Setting:
    precision: str
    bits: int | None
    """Of its weights; None if it has none that are integers."""


class Ladder:
    """Upgrades are counted from the model that the recipe gives as it stands."""

    def __init__(self, job: Job, start: Candidate, bits_only: bool) -> None:
        recipe, planner = job.recipe, start.planner
        self._recipe, self.io = recipe, io_type(recipe)
        self.keeps_integers = recipe.integer_only or target_of(recipe).prefers_integers
        self.ops = {op.key: op for op in planner.model.ops() if op.key in start.plan.choices}
        self.start = {
            key: Setting(choice.precision, choice.weights.bits if choice.weights else None)
            for key, choice in start.plan.choices.items()
        }
        for node, dtype in planner.precisions(recipe).dtypes.items():
            # A loop with one float slot is listed as float, but its other slots can still be raised.
            self.start |= {
                op.key: replace(self.start[op.key], precision=dtype) for op in node.ops if op.key in self.start
            }
        requests = {op.key: request for op, request in requests_of(job.model, recipe).items() if op.key in self.ops}
        self._free_bits = {key for key, request in requests.items() if "weight_bits" not in request.by_rule}
        self._free = {key for key, request in requests.items() if "precision" not in request.by_rule and not bits_only}
        self._asked_bits = {key: request.weight_bits for key, request in requests.items()}
        if self.keeps_integers:
            wide = planner.preview(self._with([Rule(at=key, precision="int16") for key in sorted(self._free)]))
            self._free = {key for key in self._free if wide[key].precision == "int16" != self.start[key].precision}

    def _with(self, rules: Iterable[Rule]) -> Recipe:
        return replace(self._recipe, rules=(*self._recipe.rules, *rules))

    def wide_activations(self, ops: Iterable[Op]) -> State | None:
        """What it takes for all of these ops to stop rounding activations; None if that cannot be."""
        narrow = ("int8",) if self.keeps_integers else INTEGER_SCHEMES
        keys = {op.key for op in ops if op.kind not in CASTS and self.start[op.key].precision in narrow}
        return frozenset(Upgrade(key, ACTIVATIONS) for key in keys) if keys <= self._free else None

    def exact_inputs(self, op: Op) -> State | None:
        """The same for a layer that starts as dynamic."""
        return frozenset([Upgrade(op.key, ACTIVATIONS)]) if op.key in self._free else None

    def wider_weights(self, op: Op) -> list[tuple[int | None, State]]:
        """The widths that its weights can go up to, with None for float, and what each takes."""
        start, steps, taken = self.start[op.key], list[tuple[int | None, State]](), State()
        for bits, kind in BITS.items():
            if start.bits and start.bits < bits and op.key in self._free_bits:
                taken |= {Upgrade(op.key, kind)}
                steps.append((bits, taken))
        if not self.keeps_integers and op.key in self._free and op.key in self._free_bits:
            steps.append((None, taken | {Upgrade(op.key, ACTIVATIONS), Upgrade(op.key, FLOAT_WEIGHTS)}))
        return steps

    def may_be_dynamic(self, key: str, state: State) -> bool:
        """Only dense layers have a dynamic kernel that is both fast and finer than static int8."""
        setting, is_dense = self.setting(key, state), self.ops[key].kind == "FULLY_CONNECTED"
        return is_dense and setting.precision == "weight-only" and self.start[key].precision in INTEGER_SCHEMES

    def setting(self, key: str, state: State) -> Setting:
        start = self.start[key]
        bits = max((bits for bits, kind in BITS.items() if (key, kind) in state), default=start.bits)
        if (key, FLOAT_WEIGHTS) in state:
            return Setting("float", None)
        if (key, ACTIVATIONS) not in state:
            return Setting(start.precision, bits)
        if self.keeps_integers:
            return Setting("int16", bits)
        op = self.ops[key]
        if not (layer_of(op) or (op.kind in recurrent.FUSED and large_constants(op, None, "weight-only"))):
            return Setting("float", None)
        return Setting("dynamic" if (key, DYNAMIC) in state else "weight-only", bits or 8)

    def recipe(self, state: State) -> Recipe:
        kinds = defaultdict(set)
        for upgrade in state:
            kinds[upgrade.at].add(upgrade.kind)
        rules = []
        for key in (key for key in self.ops if key in kinds):
            setting = self.setting(key, state)
            bits = setting.bits if setting.bits != self._asked_bits[key] else None
            precision = setting.precision if ACTIVATIONS in kinds[key] else None
            rules.append(Rule(at=key, precision=precision, weight_bits=bits))
        return self._with(rules)


def raised_ops(state: State) -> set[str]:
    return {upgrade.at for upgrade in state}
