"""Expands weights that came quantized, where the recipe asks for a form that they do not have."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import closing

from quantkit.graph.constants import real_values, storage_key
from quantkit.graph.model import FLOAT, UNSTAMPED, Edges, Model, Op, Tensor
from quantkit.graph.pages import Spill, release_pages
from quantkit.kernels import Array
from quantkit.ops.table import weight_spec
from quantkit.passes.settings import PassSettings

# Besides the layers, these may read the integers themselves. Substitution makes layers of them once they are float.
_WEIGHT_POSITIONS = {"BATCH_MATMUL": 1, "GATHER": 0, "DEQUANTIZE": 0}


def weights_to_expand(model: Model, keeps: Callable[[Tensor], bool]) -> Iterator[tuple[Op, int]]:
    """Each op and input position of integer weights that serve a float result, and are not to be kept."""
    edges = Edges(*model.subgraphs)
    for op in model.ops():
        spec = weight_spec(op)
        position = spec.position if spec else _WEIGHT_POSITIONS.get(op.kind)
        weights = op.optional(position)
        if position is None or weights is None or weights.data is None or not weights.quantization:
            continue
        is_matrix = len(weights.shape) > 1 and "int" in weights.dtype
        if is_matrix and _float_result(op, edges) and not keeps(weights):
            yield op, position


def _float_result(op: Op, edges: Edges) -> Tensor | None:
    """A GATHER gives integers, which a DEQUANTIZE may then expand."""
    reader = edges.only_consumer(op.output) if op.kind == "GATHER" else None
    result = reader.output if reader and reader.kind == "DEQUANTIZE" else op.output
    return result if result.is_float and (op.kind != "DEQUANTIZE" or result not in edges.outputs) else None


def expand_weights(model: Model, settings: PassSettings) -> None:
    """Signatures share their weights, so each is expanded once. A large model's go to mapped files."""
    edges = Edges(*model.subgraphs)
    expanded: dict[Hashable, Array] = {}
    gone: set[Op] = set()
    with closing(Spill()) as spill:
        for op, position in list(weights_to_expand(model, settings.keeps_weights)):
            stored = op.input(position)
            assert stored.quantization
            weights = stored.derive("expanded", name=stored.name, dtype=FLOAT, quantization=None, other_fields={})
            key = storage_key(stored), stored.shape, _scales_key(stored)
            if key not in expanded:
                weights.data = real_values(stored)
                spill.take(weights)
                expanded[key] = weights.values
                release_pages(stored.values)
            weights.data = expanded[key]
            if op.kind == "DEQUANTIZE":
                op.output.make_constant(weights.data)
                gone.add(op)
                continue
            op.inputs[position] = weights
            op.options.pop("asymmetricQuantizeInputs", None)
            op.version = UNSTAMPED
            if not op.output.is_float:
                (dequantize,) = edges.consumers[op.output]
                op.outputs = dequantize.outputs
                gone.add(dequantize)
    for subgraph in model.subgraphs:
        subgraph.ops = [op for op in subgraph.ops if op not in gone]


def _scales_key(stored: Tensor) -> Hashable:
    table = stored.quantization
    assert table
    blocks = tuple(map(storage_key, table.detail_tensors.values()))
    return table.scales.tobytes(), table.zero_points.tobytes(), blocks
