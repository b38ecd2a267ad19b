"""Depthwise layers along an int8 residual stream, wherever its channels need new factors."""

from collections.abc import Collection, Mapping, Sequence

from quantkit.algorithms.equalization.flow import constant_operand
from quantkit.analysis.streams import is_residual_sum, sums_before
from quantkit.graph.channelwise import can_be_rows, channelwise
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.ops.layers import layer_of

# Where a sum's range is this many times its input's, huge channels have appeared. Their factors would crush the same
# channels in all the blocks before. A new set of factors costs one more rounding, so a smaller step does not get one.
_MAX_RANGE_GROWTH = 2.0


def fuse_channel_arithmetic(subgraph: Subgraph, int8: Collection[str]) -> None:
    """A MUL by a constant for each channel, with any ADD of another that follows, becomes one depthwise layer.

    `int8` are the keys of the ops that may be fused.
    """

    @rule("MUL", "ADD")
    def channel_arithmetic(last: Op, build: Rewrite) -> None:
        writers = filter(None, map(build.edges.producer.get, last.operands))
        for first in [last] if last.kind == "MUL" else writers:
            if _end_of_channel_arithmetic(first, build.edges, int8) is last:
                data, factors = _data_and_constant(first)
                offsets = 0.0 if first is last else _data_and_constant(last)[1]
                clamp = last.activation
                build.remove(first)
                build.add(*channelwise(last.key, data, last.output, factors, offsets, fusedActivationFunction=clamp))

    apply_rules(subgraph, [channel_arithmetic])


def _end_of_channel_arithmetic(op: Op, edges: Edges, int8: Collection[str]) -> Op | None:
    """If the op scales each channel: the ADD that then shifts each, or else the op itself."""

    def is_channelwise(step: Op, kind: str) -> bool:
        if step.kind != kind or step.key not in int8 or constant_operand(step) is None:
            return False
        return _data_and_constant(step)[0].shape == step.output.shape

    if not is_channelwise(op, "MUL") or not can_be_rows(op.output):
        return None
    adder = edges.only_consumer(op.output)
    return adder if adder and not op.activation and is_channelwise(adder, "ADD") else op


def _data_and_constant(op: Op) -> tuple[Tensor, Array]:
    place = constant_operand(op)
    assert place is not None
    return op.input(1 - place), op.input(place).values.reshape(-1)


def add_stream_layers(subgraph: Subgraph, norm_inputs: Sequence[Tensor], ranges: Mapping[str, Range]) -> None:
    """Gives an input of a residual sum a layer of its own, if the sum cannot or should not share its factors."""
    stream = sums_before(norm_inputs, Edges(subgraph))

    @rule("ADD", when=lambda op: op in stream)
    def stream_layer(total: Op, build: Rewrite) -> None:
        inputs = list(total.inputs)
        for position, term in total.float_inputs():
            if _needs_own_factors(term, total, build.edges, ranges):
                inputs[position] = copy = term.derive(f"{total.key}/refactored")
                build.add(*channelwise(f"{total.key}/refactor{position}", term, copy))
        if build.ops:
            build.changed(inputs=inputs)

    apply_rules(subgraph, [stream_layer])


def _writer(tensor: Tensor, edges: Edges) -> Op | None:
    """The op that computes its values, which a reshape does not."""
    op = edges.producer.get(tensor)
    return _writer(op.input(0), edges) if op and op.kind == "RESHAPE" else op


def _needs_own_factors(term: Tensor, total: Op, edges: Edges, ranges: Mapping[str, Range]) -> bool:
    writer = _writer(term, edges)
    layer = layer_of(writer) if writer else None
    if (layer and not layer.is_lookup) or not can_be_rows(term):
        return False
    if writer is None or not is_residual_sum(writer):
        return True
    return ranges[total.output.key].span > _MAX_RANGE_GROWTH * ranges[term.key].span
