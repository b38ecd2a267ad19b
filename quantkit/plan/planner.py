"""From a simplified model, its statistics and a recipe to a plan."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from quantkit.calibration.statistics import Observed
from quantkit.errors import QuantkitError, listed
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model, Op
from quantkit.kernels.affine import Affine, Range, covering
from quantkit.ops import recurrent
from quantkit.ops.table import CASTS, CONTROL_FLOW
from quantkit.plan.groups import Groups
from quantkit.plan.nodes import Network, Node
from quantkit.plan.obstacles import NEVER_RAN
from quantkit.plan.plan import Choice, Plan
from quantkit.plan.precisions import Precisions, choose_precisions
from quantkit.plan.ranges import chosen_ranges, exact_ranges
from quantkit.plan.requests import Request, io_type, quantizes_activations, requests_of
from quantkit.plan.weights import delicate_layers, float_compute_choice, layer_choice
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.targets.catalog import TARGETS

_INNER_TYPES = {"cell": "int16", "hidden": "int8", "state": "int16"} | {f"gate{n}": "int16" for n in range(4)}


class Planner:
    """Holds what does not depend on the recipe, so that a search can make many plans cheaply."""

    def __init__(self, model: Model, observed: Mapping[str, Observed], gains: Collection[str] = ()) -> None:
        """`gains` are the multipliers that equalization put beside float ops. They stay float too."""
        self.model, self.observed, self.gains = model, observed, gains
        self.network = Network(model)

    @cached_property
    def exact(self) -> dict[str, Range]:
        constants = [tensor for tensor in self.network.outputs if tensor.is_float and tensor.data is not None]
        given = {t.key: Range(float(t.values.min(initial=0)), float(t.values.max(initial=0))) for t in constants}
        return given | exact_ranges(self.network, self.observed)

    def _requests(self, recipe: Recipe) -> dict[Op, Request]:
        requests = requests_of(self.model, recipe)
        return requests | {op: replace(requests[op], precision="float") for op in requests if op.key in self.gains}

    def precisions(self, recipe: Recipe) -> Precisions:
        ranges = self.exact if quantizes_activations(recipe) else {}
        return choose_precisions(self.network, recipe, self._requests(recipe), ranges)

    def preview(self, recipe: Recipe) -> dict[str, Choice]:
        """The choices that the graph alone decides, before any sample is seen."""
        requests = self._requests(recipe)
        return self._choices(recipe, requests, choose_precisions(self.network, recipe, requests, None))

    def plan(self, recipe: Recipe, method: str = "minmax", overrides: Mapping[str, Range] | None = None) -> Plan:
        """`method` chooses the ranges that no rule and no override does."""
        requests, precisions = self._requests(recipe), self.precisions(recipe)
        choices, runtime = self._choices(recipe, requests, precisions), TARGETS[recipe.target].runtime
        warnings = (*precisions.warnings, *_unseen_warnings(precisions))
        if not quantizes_activations(recipe):
            return Plan(choices, {}, {}, runtime, warnings)
        ranges = chosen_ranges(self.network, self.observed, self.exact, precisions.dtypes, requests, method)
        written, read = self._parameters(recipe, precisions.dtypes, {**ranges, **(overrides or {})})
        return Plan(choices, written, read, runtime, warnings)

    def _choices(self, recipe: Recipe, requests: Mapping[Op, Request], precisions: Precisions) -> dict[str, Choice]:
        runtime, delicate = TARGETS[recipe.target].runtime, delicate_layers(self.network)
        choices: dict[str, Choice] = {}
        for node in self.network.nodes:
            if node.op.kind in CASTS:
                continue
            choice = _choice(node, requests[node.op], precisions, runtime, delicate.get(node.op, ""))
            for op in node.ops:
                # A loop or branch counts as float if any of its slots is.
                if op.key not in choices or choices[op.key].precision != "float":
                    choices[op.key] = choice
        choices |= dict.fromkeys(self.gains, Choice("float", reason="it evens out channels next to a float op"))
        inline = set(self.network.subgraphs)
        for op in (op for subgraph in self.model.subgraphs if subgraph not in inline for op in subgraph.ops):
            if op.float_inputs() or op.float_outputs():
                choices[op.key] = Choice("float", reason="its subgraph is unused, or belongs to an op that stays float")
        return choices

    def _parameters(
        self, recipe: Recipe, dtypes: Mapping[Node, str], ranges: Mapping[str, Range]
    ) -> tuple[dict[str, Affine], dict[tuple[str, int], Affine]]:
        groups, io = Groups(self.network, dtypes, ranges, TARGETS[recipe.target].runtime), io_type(recipe)
        inner_io = "int8" if io == "uint8" else io
        boundary = [t for s in self.network.entries for t in (*s.inputs, *s.outputs) if t.is_float and io != "float"]
        if unknown := [t.name for t in boundary if not ranges.get(t.key, Range(0, float("inf"))).span < 1e30]:
            raise QuantkitError(
                f"--io {io} needs a finite range for {listed(unknown)}. "
                "Give samples for every signature, or use --io float."
            )
        fed_back = set()
        for entry in entries_of(self.model, recipe.feedback):
            subgraph = self.model.subgraphs[entry.subgraph]
            for output, input_ in ((subgraph.outputs[o], subgraph.inputs[i]) for o, i in entry.feedback):
                fed_back.add(input_)
                for dtype in INTEGER_SCHEMES if output.key in ranges and input_.key in ranges else ():
                    groups.share(output, input_, dtype)
        for tensor in boundary:
            if recipe.input_range and tensor in self.network.inputs and tensor not in fed_back:
                groups.pin(tensor, covering(Range(*recipe.input_range), inner_io))
        groups.join()
        groups.settle()

        written = {t.key: groups.affine(t, dtype) for node, dtype in dtypes.items() for t in node.writes}
        read = {(r.owner, r.position): groups.read(node, r) for node in dtypes for r in node.reads}
        for node in (node for node in dtypes if node.op.kind in recurrent.FUSED):
            keys = {recurrent.inner_key(node.op.output.key, name): dtype for name, dtype in _INNER_TYPES.items()}
            written |= {key: covering(ranges[key], dtype) for key, dtype in keys.items() if key in ranges}
        for subgraph in self.network.entries if io != "float" else ():
            at_edge = {
                t: groups.affine(t, inner_io).as_type(io) for t in (*subgraph.inputs, *subgraph.outputs) if t.is_float
            }
            written |= {t.key: at_edge[t] for t in subgraph.inputs if t in at_edge}
            read |= {(subgraph.key, place): at_edge[t] for place, t in enumerate(subgraph.outputs) if t in at_edge}
        return written, read


def _choice(node: Node, request: Request, precisions: Precisions, runtime: str, delicate: str) -> Choice:
    dtype, reason, layer = precisions.dtypes.get(node), precisions.reasons.get(node, ""), node.layer
    if dtype:
        choice = layer_choice(layer, dtype, request, delicate) if layer and not layer.is_lookup else None
        return replace(choice, reason=reason or choice.reason) if choice else Choice(dtype, reason=reason)
    if request.precision == "float":
        return Choice("float", reason="a rule keeps it float")
    if request.precision not in INTEGER_SCHEMES:
        return (
            Choice("float")
            if node.op.kind in CONTROL_FLOW
            else float_compute_choice(node, request, request.precision, runtime, delicate)
        )
    if layer and reason != NEVER_RAN and (runtime != "micro" or layer.is_lookup):
        # Its activations stay float, but the file can still be small.
        return replace(float_compute_choice(node, request, "weight-only", runtime, delicate), reason=reason)
    return Choice("float", reason=reason or "another access of its variable stays float")


def _unseen_warnings(precisions: Precisions) -> list[str]:
    unseen = [node.op for node, reason in precisions.reasons.items() if reason == NEVER_RAN]
    if not unseen:
        return []
    names = listed(dict.fromkeys(f"{op.type} {op.name}" for op in unseen), 4)
    return [
        f"Some ops stay float because a branch, loop or signature never ran on the samples: {names}. "
        "Add samples that reach them."
    ]
