"""Undoes the joins that are cut apart again, and the cuts that are only joined again."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np

from quantkit.analysis.axes import cut_of
from quantkit.analysis.ends import leads_to_a_layer
from quantkit.analysis.parts import is_reshape
from quantkit.graph.build import options_table
from quantkit.graph.model import UNSTAMPED, Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.kernels import Array
from quantkit.ops.layers import layer_of
from quantkit.ops.table import ELEMENTWISE, JOINS, RESHAPES, SLICES, SPLITS
from quantkit.passes.cutting import Cutter, piece_of
from quantkit.passes.identities import is_unquantized

# The sides of one box are alike, and need no layers of their own.
_BOX_SIDES = 4
# More pieces of one length than this are a series of like things, such as key points.
_MAX_EQUAL_PIECES = 2
_MAX_DEPTH = 32


def _is_float_cut(op: Op) -> bool:
    return op.output.is_float and is_unquantized(op)


@rule(*SLICES, *SPLITS, when=_is_float_cut)
def slice_of_join(op: Op, build: Rewrite) -> None:
    """It reads what went into the join, and so never shares a scale with the rest of it."""
    _read_sources(op, build, cuts_layers=False)


@rule(*SLICES, *SPLITS, when=_is_float_cut)
def slice_of_last_layer(op: Op, build: Rewrite) -> None:
    """A head that computes unlike things in one layer gets a layer, and so a scale, for each."""
    cut = cut_of(op)
    cuts = filter(None, map(cut_of, build.edges.consumers[cut.source] if cut else ()))
    lengths = Counter(len(places) for each in cuts for places in each.places)
    if 0 < max(lengths.values(), default=0) <= _MAX_EQUAL_PIECES and not leads_to_a_layer(op, build.edges):
        _read_sources(op, build, cuts_layers=True)


def _can_be_reshaped_to(tensor: Tensor) -> bool:
    """A RESHAPE infers only one size."""
    return tensor.free_dimensions.count(-1) < 2


def _read_sources(op: Op, build: Rewrite, cuts_layers: bool) -> None:
    cut = cut_of(op)
    edges = build.edges
    if cut is None:
        return

    @cache
    def is_only_cut(tensor: Tensor, depth: int = 0) -> bool:
        """Whether nothing needs it whole. Its writer then goes once every cut reads its own source."""
        if tensor in edges.outputs or depth > _MAX_DEPTH:
            return False
        passing = (*JOINS, *RESHAPES, *ELEMENTWISE, "TRANSPOSE")
        others = (reader for reader in edges.consumers[tensor] if not cut_of(reader))
        return all(reader.kind in passing and is_only_cut(reader.output, depth + 1) for reader in others)

    def cuts_layer(layer: Op) -> bool:
        is_shared = len(edges.consumers[layer.input(1)]) > 1
        return cuts_layers and not is_shared and layer.output.shape[-1] > _BOX_SIDES

    def may_repeat(writer: Op) -> bool:
        return is_only_cut(writer.output) and (not is_reshape(writer) or _can_be_reshaped_to(writer.output))

    cutter = Cutter(edges, build, may_repeat, cuts_layer)
    pieces = [piece_of(cut.source, cut.axis, places) for places in cut.places]
    if not all(map(cutter.parts_from_the_rest, pieces)) or not all(map(_can_be_reshaped_to, op.outputs)):
        return
    for piece, result in zip(pieces, op.outputs, strict=True):
        found = cutter.tensor(piece)
        if found.shape == result.shape and build.can_alias(result, found):
            build.alias(result, found)
        else:
            cutter.reshaped(found, result)
    build.origins |= {part: [origin] for part, origin in cutter.origins.items()}


@rule("CONCATENATION", when=lambda op: _is_float_cut(op) and not op.activation)
def depthwise_in_pieces(op: Op, build: Rewrite) -> None:
    """A convolution of each channel alone, between a split and a join, is one depthwise layer."""
    edges = build.edges
    pieces = [edges.producer.get(tensor) for tensor in op.operands]
    layers = [piece for piece in pieces if piece and edges.only_consumer(piece.output) and _reads_one_channel(piece)]
    if len(set(layers)) != len(pieces) or len(layers) < 2 or op.options.get("axis", 0) not in (3, -1):
        return
    first = layers[0]
    origins = [_channel_of(layer.input(0), edges) for layer in layers]
    source = origins[0][0]
    are_alike = all((layer.options, layer.input(1).shape) == (first.options, first.input(1).shape) for layer in layers)
    if not are_alike or origins != [(source, channel) for channel in range(source.shape[-1])]:
        return
    weights = np.concatenate([layer.input(1).values for layer in layers])
    bias = np.concatenate([_bias_of(layer) for layer in layers])
    build.remove(*layers)
    merged = replace(first, inputs=[source, build.constant(weights), build.constant(bias)], outputs=op.outputs)
    # A recipe's rule for every join must not reach the layer.
    build.add(_as_depthwise(merged, build))
    build.origins[build.ops[0]] = layers


def _reads_one_channel(op: Op) -> bool:
    layer = layer_of(op) if op.kind == "CONV_2D" else None
    return layer is not None and layer.weights.is_float and layer.weights.shape[-1] == 1 and is_unquantized(op)


def _channel_of(tensor: Tensor, edges: Edges) -> tuple[Tensor, int | None]:
    """The tensor of which it is one channel, and which. Otherwise itself and None."""
    writer = edges.producer.get(tensor)
    cut = cut_of(writer) if writer else None
    if writer is None or cut is None or cut.axis != 3 or tensor.shape[3:] != (1,):
        return tensor, None
    return cut.source, cut.places[writer.outputs.index(tensor)][0]


def _bias_of(layer: Op) -> Array:
    bias = layer.optional(2)
    return bias.values if bias else np.zeros(layer.input(1).shape[0], np.float32)


@rule("CONV_2D", when=_reads_one_channel)
def grouped_as_depthwise(op: Op, build: Rewrite) -> None:
    """With a group for each channel, it is a depthwise layer, which more runtimes have and which can be equalized."""
    if len(op.input(0).shape) == 4 and op.input(0).free_dimensions[-1] > 1:
        build.add(_as_depthwise(op, build))


def _as_depthwise(op: Op, build: Rewrite) -> Op:
    data, weights = op.input(0), op.input(1)
    turned = weights.derive("depthwise")
    turned.make_constant(np.ascontiguousarray(weights.values.transpose(3, 1, 2, 0)))
    options = {name: value for name, value in op.options.items() if name != "quantizedBiasType"}
    return replace(
        op,
        kind="DEPTHWISE_CONV_2D",
        inputs=[data, build.shared.setdefault(weights, turned), op.optional(2) or build.constant(_bias_of(op))],
        options=options | {"depthMultiplier": weights.shape[0] // data.shape[-1]},
        options_table=options_table("DEPTHWISE_CONV_2D"),
        version=UNSTAMPED,
    )
