"""A float model and a quantized one, with their parts matched."""

from quantkit.diagnosis.stored_constants import gains_of, narrow_constants
from quantkit.diagnosis.twins import Matches, match
from quantkit.evaluation.matching import align
from quantkit.graph.constants import real_values
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Edges, Model, Op, Tensor
from quantkit.graph.traversal import connected
from quantkit.ops.layers import layer_of
from quantkit.passes import run_passes
from quantkit.passes.inlining import inline_composites, unshare_subgraphs
from quantkit.passes.settings import PassSettings
from quantkit.plan.advice import Adviser
from quantkit.plan.nodes import Network
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner

# Rounding moves a constant by at most a step, or, in float16, by less than this share of its size.
_RELATIVE_ROUNDING = 0.01


def _agreement(model: Model, matches: Matches) -> int:
    """The results that have a twin of their shape, less those that have none."""
    results = (tensor for op in model.ops() for tensor in op.outputs)
    return sum(
        1 if tensor in matches.tensors and matches.tensors[tensor].shape == tensor.shape else -1 for tensor in results
    )


class Pair:
    """The float model is simplified as `quantize` would, so that its ops are those that were quantized."""

    def __init__(self, model: Model, quantized: Model, adviser: Adviser, runner: Runner) -> None:
        self.adviser = adviser
        self.quantized = quantized.copy()
        inline_composites(self.quantized)
        unshare_subgraphs(self.quantized)
        self.edges = Edges(*self.quantized.subgraphs)
        self.entries = entries_of(model)
        aligned = align(Program("", self.entries), Program("", entries_of(self.quantized)))
        self.quantized_entries = aligned.program.entries
        integers = any(t.affine for op in quantized.ops() for t in op.outputs)
        # Other tools, and earlier releases, leave the graph as its converter spelled it.
        settings = (PassSettings(integers=integers, runner=runner), PassSettings(integers=integers, canonical=False))
        forms = [run_passes(model, each) for each in settings]
        matched = [(form, match(form, self.quantized, aligned)) for form in forms]
        self.model, self.matches = max(matched, key=lambda pair: _agreement(*pair))
        self.network = Network(self.model)
        self.constants = {op: narrow_constants(op, twin, self.edges) for op, twin in self.matches.ops.items()}
        self.gains = {
            op: gains_of(layer, other.weights)
            for op, twin in self.matches.ops.items()
            if (layer := layer_of(op)) and (other := layer_of(twin, self.edges))
            if layer.weights.is_float and layer.weights.shape == other.weights.shape
        }

    def equalizable(self) -> set[Tensor]:
        """The tensors that lie between ops whose constants were rescaled.

        A change that nothing undoes is an error, so elsewhere no map is looked for.
        """
        changed = {op for op in self.matches.ops if self.is_rescaled(op)}
        links = [[*n.activations, *n.writes] for n in self.network.nodes if not n.layer and n.op not in changed]
        found: set[Tensor] = set()
        for region in connected([t for t in self.matches.tensors if t.is_float], links):
            writers = {self.network.writer[t].op for t in region if t in self.network.writer}
            readers = {node.op for t in region for node in self.network.readers[t]}
            if self.matches.rescaled.intersection(region) or (writers & changed and readers & changed):
                found.update(region)
        return found

    def is_rescaled(self, op: Op) -> bool:
        """Whether its twin's constants differ from its own by more than rounding explains."""
        if op in self.gains:
            return self.gains[op].rescaled
        twin = self.matches.ops[op]
        for position, tensor in op.float_inputs():
            other = self.constants[op].get(position) or twin.optional(position)
            if tensor.data is not None and tensor.size and other and other.data is not None:
                if other.shape != tensor.shape:
                    return True
                step = other.affine.scale if other.affine else 0.0
                if (abs(real_values(other) - tensor.values) > step + _RELATIVE_ROUNDING * abs(tensor.values)).any():
                    return True
        return False

    def precision(self, op: Op) -> str:
        """As the quantized model runs it: float, or the name of a scheme."""
        twins = (self.edges.producer.get(self.matches.tensors[t]) for t in op.outputs if t in self.matches.tensors)
        twin = self.matches.ops.get(op) or next(twins, None)
        if twin and (typed := next((t for t in twin.outputs if t.affine), None)):
            return typed.dtype
        stored = list(self.constants.get(op, {}).values())
        if not twin or not stored:
            return "float"
        if stored[0].dtype == "float16":
            return "float16"
        return "dynamic" if stored[0] in twin.inputs else "weight-only"
