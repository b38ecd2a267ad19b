"""Depthwise layers along an int8 residual stream, wherever its channels need new factors."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from quantkit.algorithms.equalization.channel_flow import constant_operand
from quantkit.graph.channelwise import can_be_rows, channelwise
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.ops.layers import layer_of

# Where a sum's range is this many times its input's, huge channels have appeared. Their factors would crush the same
# channels in all the blocks before. A new set of factors costs one more rounding, so a smaller step does not get one.
_NEW_FACTORS_AT = 2.0


def fuse_channel_arithmetic(subgraph: Subgraph, is_int8: Collection[Op]) -> None:
    """A MUL by a constant for each channel, with any ADD of another that follows, becomes one depthwise layer."""
    edges = Edges(subgraph)
    replacements: dict[Op, list[Op]] = {}
    for op in subgraph.ops:
        place = constant_operand(op) if op.kind == "MUL" and op in is_int8 else None
        if place is None or not can_be_rows(op.output) or op.input(1 - place).shape != op.output.shape:
            continue
        last = op
        offsets: Array | float = 0.0
        adder = edges.only_consumer(op.output)
        if adder and adder.kind == "ADD" and adder in is_int8 and not op.activation:
            offset_place = constant_operand(adder)
            if offset_place is not None and adder.output.shape == op.output.shape:
                last = adder
                offsets = adder.input(offset_place).values.reshape(-1)
        factors = op.input(place).values.reshape(-1)
        parts = channelwise(
            last.key, op.input(1 - place), last.output, factors, offsets, fusedActivationFunction=last.activation
        )
        identities = tuple(dict.fromkeys((*op.identities, *last.identities)))
        replacements |= {op: [], last: [replace(part, formerly=identities) for part in parts]}
    subgraph.replace_ops(replacements)


def free_stream(subgraph: Subgraph, norm_inputs: Sequence[Tensor], ranges: Mapping[str, Range]) -> None:
    """Gives an input of a residual sum a layer of its own, if the sum cannot or should not share its factors."""
    edges = Edges(subgraph)
    before: dict[Op, list[Op]] = {}
    for total in _residual_sums(norm_inputs, edges):
        for position, term in total.float_inputs():
            if _needs_own_factors(term, total, edges, ranges):
                copy = term.derive(f"{total.key}/refactored")
                parts = channelwise(f"{total.key}/refactor{position}", term, copy)
                before.setdefault(total, []).extend(replace(part, formerly=total.identities) for part in parts)
                total.inputs[position] = copy
    subgraph.replace_ops({total: [*parts, total] for total, parts in before.items()})


def _writer(tensor: Tensor, edges: Edges) -> Op | None:
    """The op that computes its values, which a reshape does not."""
    op = edges.producer.get(tensor)
    return _writer(op.input(0), edges) if op and op.kind == "RESHAPE" else op


def _is_residual_sum(op: Op) -> bool:
    return op.kind == "ADD" and all(t.data is None and t.size == op.output.size for t in op.operands)


def _residual_sums(norm_inputs: Sequence[Tensor], edges: Edges) -> Iterator[Op]:
    pending = list(norm_inputs)
    seen = set()
    while pending:
        op = _writer(pending.pop(), edges)
        if op and op not in seen and _is_residual_sum(op):
            seen.add(op)
            pending += op.operands
            yield op


def _needs_own_factors(term: Tensor, total: Op, edges: Edges, ranges: Mapping[str, Range]) -> bool:
    writer = _writer(term, edges)
    layer = layer_of(writer) if writer else None
    if (layer and not layer.is_lookup) or not can_be_rows(term):
        return False
    if writer is None or not _is_residual_sum(writer):
        return True
    return ranges[total.output.key].span > _NEW_FACTORS_AT * ranges[term.key].span
