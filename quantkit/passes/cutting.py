"""Computes some places along one axis of a tensor without computing the others.

Values that share a tensor share a scale. So the ops that moved and joined them are repeated for those places alone, as
far back as it takes for them to have a tensor of their own.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantkit.analysis.parts import axis_before, is_reshape, steps_in_factors
from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import is_grouped, layer_of
from quantkit.ops.table import ELEMENTWISE, JOINS
from quantkit.passes.identities import is_unquantized

# Real heads nest a few ops deep. The limit keeps a made-up graph from exhausting the stack.
_MAX_DEPTH = 64


class Piece(NamedTuple):
    """Some places along one axis of a tensor, in rising order."""

    tensor: Tensor
    axis: int = 0
    places: tuple[int, ...] | None = None
    """None for all of the tensor."""


def piece_of(tensor: Tensor, axis: int, places: Array | Sequence[int]) -> Piece:
    return Piece(tensor) if len(places) == tensor.shape[axis] else Piece(tensor, axis, tuple(map(int, places)))


class Cutter:
    def __init__(
        self,
        edges: Edges,
        build: Builder,
        may_repeat: Callable[[Op], bool] = lambda op: True,
        cuts_layer: Callable[[Op], bool] = lambda op: False,
    ) -> None:
        """`cuts_layer` chooses the layers that may be repeated for some of their output channels."""
        self._edges = edges
        self._build = build
        self._may_repeat = may_repeat
        self._cuts_layer = cuts_layer
        self._parted: dict[Piece, bool] = {}
        self.made: dict[Piece, Tensor] = {}
        self.origins: dict[Op, Op] = {}
        """For each op that repeats another, that one."""

    def parts_from_the_rest(self, piece: Piece, depth: int = 0) -> bool:
        """Whether going back from it reaches a join or a layer where it leaves other values behind."""
        op = self._edges.producer.get(piece.tensor)
        if op is None or piece.places is None or depth > _MAX_DEPTH:
            return False
        if piece not in self._parted:
            sources = self._sources(op, piece) or []
            drops_an_input = op.kind in JOINS and 0 < len(sources) < sum(bool(item.size) for item in op.operands)
            goes_on = bool(sources) and self._may_repeat(op)
            self._parted[piece] = (
                (drops_an_input and (goes_on or all(source.places is None for source in sources)))
                or (goes_on and (bool(layer_of(op)) or _parts_by_factor(op, piece)))
                or (goes_on and any(self.parts_from_the_rest(source, depth + 1) for source in sources))
            )
        return self._parted[piece]

    def tensor(self, piece: Piece) -> Tensor:
        """Adds the ops that compute it."""
        if piece.places is None:
            return piece.tensor
        if piece not in self.made:
            self.made[piece] = self._repeated(piece) if self.parts_from_the_rest(piece) else self.sliced(piece)
        return self.made[piece]

    def sliced(self, piece: Piece) -> Tensor:
        """Takes it out of the whole tensor."""
        source, axis, places = piece
        assert places is not None
        result = self._shrunk(piece)
        steps = set(np.diff(places).tolist()) or {1}
        if source.data is not None:
            return self._build.constant(source.data.take(places, axis))
        if len(steps) == 1:
            self._build.slice(source, result, axis, places[0], steps.pop())
        else:
            self._build.op("GATHER", [source, list(places)], [result], axis=axis)
        return result

    def reshaped(self, source: Tensor, result: Tensor) -> Tensor:
        if result.dimensions.count(-1) > 1:  # Only a part that needs no change of shape has several unknown sizes.
            self._build.op("CONCATENATION", [source], [result])
        else:
            self._build.op("RESHAPE", [source, _new_shape(result)], [result])
        return result

    def _sources(self, op: Op, piece: Piece) -> list[Piece] | None:
        """The pieces of its operands from which the op computes this piece, if it can do that alone."""
        tensor, axis, places = piece
        if len(op.outputs) != 1 or not op.operands or not is_unquantized(op) or tensor.dimensions[axis] < 0:
            return None
        wanted = np.array(places)
        if op.kind in JOINS:
            return _joined_pieces(op, axis, wanted)
        if op.kind in ELEMENTWISE and len(op.computed) == 1 and op.computed[0].dimensions == tensor.dimensions:
            return [_broadcast_piece(operand, axis - len(tensor.shape), wanted) for operand in op.operands]
        if layer := layer_of(op):
            is_plain = op.kind in ("CONV_2D", "FULLY_CONNECTED") and not is_grouped(op)
            if not is_plain or axis != len(tensor.shape) - 1 or not self._cuts_layer(op):
                return None
            return [Piece(layer.data), *(piece_of(constant, 0, wanted) for constant in op.operands[1:])]
        if is_reshape(op):
            return _reshaped_piece(op.input(0), piece)
        before = axis_before(op, axis)
        return None if before is None else [piece_of(op.input(0), before, wanted)]

    def _repeated(self, piece: Piece) -> Tensor:
        op = self._edges.producer[piece.tensor]
        inputs = [self.tensor(source) for source in self._sources(op, piece) or ()]
        if op.kind == "CONCATENATION" and len(inputs) == 1 and not op.activation:
            return inputs[0]
        result = self._shrunk(piece)
        key = self._build.key_after(op, _digest(piece))
        if is_reshape(op) or (op.kind == "PACK" and len(inputs) == 1 and result.dimensions.count(-1) < 2):
            twin = new_op(key, "RESHAPE", [inputs[0], self._build.constant(_new_shape(result))], [result])
        else:
            others = [] if op.kind in JOINS else op.inputs[len(inputs) :]
            options = op.options | ({"valuesCount": len(inputs)} if op.kind == "PACK" else {})
            twin = replace(op, key=key, inputs=[*inputs, *others], outputs=[result], options=options)
        twin.formerly = op.identities
        self.origins[twin] = op
        self._build.ops.append(twin)
        return result

    def _shrunk(self, piece: Piece) -> Tensor:
        tensor, axis, places = piece
        assert places is not None

        def shorter(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return (*sizes[:axis], len(places), *sizes[axis + 1 :])

        return tensor.derive(
            f"from{places[0]}",
            key=self._build.key_after(tensor, _digest(piece)),
            shape=shorter(tensor.shape),
            shape_signature=tensor.shape_signature and shorter(tensor.shape_signature),
            part_of=(tensor.key, *tensor.part_of),
        )


def _new_shape(result: Tensor) -> list[int]:
    """A RESHAPE infers one size. If more are free, `dynamic_reshape` sees to them at the end."""
    return list(result.free_dimensions if result.free_dimensions.count(-1) < 2 else result.dimensions)


def _digest(piece: Piece) -> str:
    """Keys hold it, so that statistics and recipes name the same piece in every run."""
    return hashlib.sha256(repr((piece.axis, piece.places)).encode()).hexdigest()[:8]


def _parts_by_factor(op: Op, piece: Piece) -> bool:
    """Whether the op gives the places along that axis very different sizes."""
    return bool(steps_in_factors(op, piece.axis))


def _joined_pieces(op: Op, axis: int, places: Array) -> list[Piece] | None:
    rank = len(op.output.shape)
    is_pack = op.kind == "PACK"
    joined = op.options.get("axis", 0) % rank
    inputs = [tensor for tensor in op.operands if tensor.size]
    if any(len(tensor.shape) != rank - is_pack for tensor in inputs):
        return None  # The stored shapes are placeholders.
    if axis != joined:
        return [piece_of(tensor, axis - (is_pack and axis > joined), places) for tensor in op.operands]
    if is_pack:
        return [Piece(op.input(place)) for place in places]
    found = []
    start = 0
    for tensor in inputs:
        own = places[(places >= start) & (places < start + tensor.shape[axis])] - start
        found += [piece_of(tensor, axis, own)] if len(own) else []
        start += tensor.shape[axis]
    return found if start == op.output.shape[axis] else None


def _broadcast_piece(operand: Tensor, axis: int, places: Array) -> Piece:
    """`axis` counts from the end."""
    is_repeated = len(operand.shape) < -axis or operand.shape[axis] == 1
    return Piece(operand) if is_repeated else piece_of(operand, axis % len(operand.shape), places)


def _reshaped_piece(source: Tensor, piece: Piece) -> list[Piece] | None:
    """The same values before a reshape, if they lie along one axis there too."""
    if piece.tensor.dimensions.count(-1) > 1:
        return None
    chosen = np.zeros(piece.tensor.shape, bool)
    np.moveaxis(chosen, piece.axis, 0)[list(piece.places or ())] = True
    chosen = chosen.reshape(source.shape)
    for axis, length in enumerate(source.dimensions):
        rows = np.moveaxis(chosen, axis, 0).reshape(source.shape[axis], -1)
        if length > 1 and (rows == rows[:, :1]).all():
            return [piece_of(source, axis, np.flatnonzero(rows[:, 0]))]
    return None
