"""Gives every integer port its scale and zero point, the model's inputs and outputs included."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantkit.errors import QuantkitError, listed
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model, Tensor
from quantkit.kernels.affine import Affine, Range, covering
from quantkit.ops import recurrent
from quantkit.plan.groups import Groups
from quantkit.plan.nodes import Network, Node
from quantkit.plan.obstacles import LARGEST_RANGE
from quantkit.plan.requests import io_type
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.targets.catalog import target_of

# The types of the values that a fused recurrent op keeps to itself.
_INNER_TYPES = {"cell": "int16", "hidden": "int8", "state": "int16"} | {f"gate{n}": "int16" for n in range(4)}


@dataclass
class Scales:
    """The two tables of a Plan."""

    written: dict[str, Affine] = field(default_factory=dict)
    read: dict[tuple[str, int], Affine] = field(default_factory=dict)


def choose_scales(
    model: Model, network: Network, recipe: Recipe, dtypes: Mapping[Node, str], ranges: Mapping[str, Range]
) -> Scales:
    io = io_type(recipe)
    # No op computes in uint8. Such a port is the int8 form with another zero point.
    inner_io = "int8" if io == "uint8" else io
    ports = _integer_ports(network, io, ranges)
    groups = Groups(network, dtypes, ranges, target_of(recipe).runtime)
    fed_back = _fed_back_pairs(model, recipe)
    for output, input_ in fed_back:
        if output.key in ranges and input_.key in ranges:
            for dtype in INTEGER_SCHEMES:
                groups.share(output, input_, dtype)
    if recipe.input_range:
        states = {input_ for _, input_ in fed_back}
        for tensor in ports:
            if tensor in network.inputs and tensor not in states:
                groups.pin(tensor, covering(Range(*recipe.input_range), inner_io))
    groups.join()
    groups.settle()

    scales = _of_nodes(groups, dtypes, ranges)
    at_edge = {tensor: groups.affine(tensor, inner_io).as_type(io) for tensor in ports}
    for subgraph in network.entries:
        scales.written |= {tensor.key: at_edge[tensor] for tensor in subgraph.inputs if tensor in at_edge}
        for position, tensor in enumerate(subgraph.outputs):
            if tensor in at_edge:
                scales.read[subgraph.key, position] = at_edge[tensor]
    return scales


def _integer_ports(network: Network, io: str, ranges: Mapping[str, Range]) -> list[Tensor]:
    """The model's inputs and outputs that become integers."""
    if io == "float":
        return []
    ports = [tensor for entry in network.entries for tensor in (*entry.inputs, *entry.outputs) if tensor.is_float]
    unknown = [
        tensor.name for tensor in ports if tensor.key not in ranges or not ranges[tensor.key].span < LARGEST_RANGE
    ]
    if unknown:
        raise QuantkitError(
            f"--io {io} needs a finite range for {listed(unknown)}. "
            "Give samples for every signature, or use --io float."
        )
    return ports


def _fed_back_pairs(model: Model, recipe: Recipe) -> list[tuple[Tensor, Tensor]]:
    """Each output that the caller feeds back, with the input that takes it."""
    pairs = []
    for entry in entries_of(model, recipe.feedback):
        subgraph = model.subgraphs[entry.subgraph]
        pairs += [(subgraph.outputs[output], subgraph.inputs[input_]) for output, input_ in entry.feedback]
    return pairs


def _of_nodes(groups: Groups, dtypes: Mapping[Node, str], ranges: Mapping[str, Range]) -> Scales:
    scales = Scales()
    for node, dtype in dtypes.items():
        scales.written |= {tensor.key: groups.affine(tensor, dtype) for tensor in node.writes}
        scales.read |= {(read.owner, read.position): groups.read(node, read) for read in node.reads}
        if node.op.kind in recurrent.FUSED:
            for name, inner_type in _INNER_TYPES.items():
                key = recurrent.inner_key(node.op.output.key, name)
                if key in ranges:
                    scales.written[key] = covering(ranges[key], inner_type)
    return scales
