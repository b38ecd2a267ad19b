"""Gives every integer port its scale and zero point, the model's inputs and outputs included."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.errors import QuantkitError, listed
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model, Tensor
from quantkit.kernels.affine import Affine, Range, covering, hull
from quantkit.ops import recurrent
from quantkit.plan.decoders import buffer_types
from quantkit.plan.exactness import index_inputs, whole_number_grid, whole_number_outputs
from quantkit.plan.groups import INT16_HEADROOM, Groups
from quantkit.plan.nodes import Network, Node
from quantkit.plan.obstacles import MAX_RANGE
from quantkit.plan.requests import io_type
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.targets.catalog import target_of

# The types of the values that a fused recurrent op keeps to itself.
_INNER_TYPES = {"cell": "int16", "hidden": "int8", "state": "int16"} | {f"gate{n}": "int16" for n in range(4)}


@dataclass
class Scales:
    """`written` and `read` are those of a Plan."""

    written: dict[str, Affine] = field(default_factory=dict)
    read: dict[tuple[str, int], Affine] = field(default_factory=dict)
    float_ports: list[Tensor] = field(default_factory=list)
    """The inputs and outputs that stay float although integers were asked for."""


def choose_scales(
    model: Model, network: Network, recipe: Recipe, dtypes: Mapping[Node, str], ranges: Mapping[str, Range]
) -> Scales:
    io = io_type(recipe)
    # No op computes in uint8. Such a port is the int8 form with another zero point.
    inner_io = "int8" if io == "uint8" else io
    ports = _float_ports(network, io, ranges) if io != "float" else []
    exact_grids = _exact_grids(network, inner_io, ranges) if ports else {}
    staying = [tensor for tensor in ports if tensor in exact_grids and exact_grids[tensor] is None]
    ports = [tensor for tensor in ports if tensor not in staying]
    groups = Groups(network, dtypes, ranges, target_of(recipe).runtime)
    linked = _linked_pairs(model)
    for output, input_ in linked:
        if output.key in ranges and input_.key in ranges:
            for dtype in INTEGER_SCHEMES:
                groups.share(output, input_, dtype)
    if recipe.input_range:
        states = {input_ for _, input_ in linked}
        for tensor in ports:
            if tensor in network.inputs and tensor not in states:
                groups.pin(tensor, covering(Range(*recipe.input_range), inner_io))
    for tensor, grid in exact_grids.items():
        if grid:
            groups.pin(tensor, grid)
    buffered = _buffer_grids(network, recipe, ranges)
    for tensor, grid in buffered.items():
        groups.pin(tensor, grid)
    groups.join()
    groups.settle()

    scales = _of_nodes(groups, dtypes, ranges)
    scales.float_ports = staying
    at_edge = {tensor: groups.affine(tensor, inner_io).as_type(io) for tensor in ports} | buffered
    for subgraph in network.entries:
        scales.written |= {tensor.key: at_edge[tensor] for tensor in subgraph.inputs if tensor in at_edge}
        for position, tensor in enumerate(subgraph.outputs):
            if tensor in at_edge:
                scales.read[subgraph.key, position] = at_edge[tensor]
    return scales


def _buffer_grids(network: Network, recipe: Recipe, ranges: Mapping[str, Range]) -> dict[Tensor, Affine]:
    """All the ports of a buffer get the same. Runtimes clear a buffer to zero bytes, so its zero point is 0."""
    ports = defaultdict(list)
    for port, dtype in buffer_types(network, recipe).items():
        ports[network.buffers[port].name, dtype].append(port)
    grids: dict[Tensor, Affine] = {}
    for (name, dtype), sharing in ports.items():
        seen = [ranges[port.key] for port in sharing if port.key in ranges]
        peak = hull(seen).peak if seen else MAX_RANGE
        if not peak < MAX_RANGE:
            raise QuantkitError(f"{name} cannot be {dtype}, since the text gave it no finite range.")
        peak *= INT16_HEADROOM if dtype == "int16" else 1
        grid = replace(covering(Range(-peak, peak), dtype), zero_point=0)
        grids |= dict.fromkeys(sharing, grid)
    return grids


def _exact_grids(network: Network, dtype: str, ranges: Mapping[str, Range]) -> dict[Tensor, Affine | None]:
    """For each port that must not be rounded, the parameters that keep it exact, or None if only float does."""
    outputs = {tensor: whole_number_grid(ranges[tensor.key], dtype) for tensor in whole_number_outputs(network)}
    return outputs | dict.fromkeys(index_inputs(network))


def _float_ports(network: Network, io: str, ranges: Mapping[str, Range]) -> list[Tensor]:
    """The model's float inputs and outputs. Each needs a range to become `io`."""
    ports = [tensor for entry in network.entries for tensor in (*entry.inputs, *entry.outputs) if tensor.is_float]
    unknown = [tensor.name for tensor in ports if tensor.key not in ranges or not ranges[tensor.key].span < MAX_RANGE]
    if unknown:
        raise QuantkitError(
            f"--io {io} needs a finite range for {listed(unknown)}. "
            "Give samples for every signature, or use --io float."
        )
    return ports


def _linked_pairs(model: Model) -> list[tuple[Tensor, Tensor]]:
    """Each output that the caller hands on, with each input that takes it."""
    graphs = [(entry, model.subgraphs[entry.subgraph]) for entry in entries_of(model)]
    given = [(buffer, graph.outputs[position]) for entry, graph in graphs for position, buffer in entry.gives]
    taken = [(buffer, graph.inputs[position]) for entry, graph in graphs for position, buffer in entry.takes]
    return [(output, input_) for buffer, output in given for other, input_ in taken if buffer == other]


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
