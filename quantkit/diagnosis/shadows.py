"""Runs each float op inside the quantized model, on the quantized inputs, to tell its own error from inherited."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.calibration.instrument import real_valued
from quantkit.diagnosis.channels import ChannelMap
from quantkit.diagnosis.twins import Matches
from quantkit.graph.build import Builder
from quantkit.graph.model import Edges, Op, Subgraph, Tensor
from quantkit.ops.table import VARIABLE_ACCESS

# An input with no twin is computed in float from the nearest ones that have, through at most this many ops.
_MAX_UNMATCHED = 16


def add_shadows(matches: Matches, maps: Mapping[Tensor, ChannelMap]) -> dict[Tensor, Tensor]:
    """Changes the quantized model. Returns the shadow of each float tensor that can have one."""
    shadows: dict[Tensor, Tensor] = {}
    for subgraph, partner in matches.subgraphs.items():
        shadows |= _Shadows(subgraph, partner, matches, maps).add()
    return shadows


class _Shadows:
    """A shadow is a float copy of an op that reads the quantized model's tensors."""

    def __init__(
        self, subgraph: Subgraph, partner: Subgraph, matches: Matches, maps: Mapping[Tensor, ChannelMap]
    ) -> None:
        self._subgraph = subgraph
        self._partner = partner
        self._twins = matches.tensors
        self._maps = maps
        self._edges = Edges(subgraph)
        self._build = Builder(f"{partner.key}/shadow")
        self._operands: dict[Tensor, Tensor | None] = {}
        self._copies: dict[Op, Op | None] = {}

    def add(self) -> dict[Tensor, Tensor]:
        shadows: dict[Tensor, Tensor] = {}
        for op in self._subgraph.ops:
            if any(tensor in self._twins for tensor in op.float_outputs()) and (copy := self._copy(op, 0)):
                shadows |= dict(zip(op.outputs, copy.outputs, strict=True))
        self._partner.ops = _interleaved(self._partner, self._build.ops)
        return shadows

    def _copy(self, op: Op, depth: int) -> Op | None:
        """None if the op has side effects, or one of its inputs cannot be had."""
        if op not in self._copies:
            pure = not op.subgraphs and op.kind not in (*VARIABLE_ACCESS, "VAR_HANDLE") and "RANDOM" not in op.kind
            operands = {t: self._operand(t, depth + 1) for t in op.operands} if pure else {}
            self._copies[op] = None
            if pure and all(operands.values()):
                inputs = [tensor and operands[tensor] for tensor in op.inputs]
                self._copies[op] = copy = replace(op, inputs=inputs, outputs=list(map(_renamed, op.outputs)))
                self._build.ops.append(copy)
        return self._copies[op]

    def _operand(self, tensor: Tensor, depth: int) -> Tensor | None:
        """What a shadow reads in place of this tensor of the float model."""
        if tensor not in self._operands:
            self._operands[tensor] = self._made(tensor, depth)
        return self._operands[tensor]

    def _made(self, tensor: Tensor, depth: int) -> Tensor | None:
        if tensor.data is not None or tensor.is_variable:
            return _renamed(tensor)
        if (twin := self._twins.get(tensor)) and tensor.is_float and (twin.is_float or twin.affine):
            value = real_valued(self._build, twin)
            return self._maps[tensor].undo(self._build, value) if tensor in self._maps else value
        if twin and twin.dtype == tensor.dtype:
            return twin
        writer = self._edges.producer.get(tensor)
        copy = self._copy(writer, depth) if writer and depth < _MAX_UNMATCHED else None
        return copy.outputs[writer.outputs.index(tensor)] if copy and writer else None


def _renamed(tensor: Tensor) -> Tensor:
    return replace(tensor, key=f"shadow/{tensor.key}", name=f"shadow/{tensor.key}")


def _interleaved(subgraph: Subgraph, extra: list[Op]) -> list[Op]:
    """Each extra op as soon as its operands exist, so that the runtime can reuse their memory."""
    ready = {tensor: place for place, op in enumerate(subgraph.ops) for tensor in op.outputs}
    places = {op: place for place, op in enumerate(subgraph.ops)}
    for op in extra:
        places[op] = max((ready.get(tensor, -1) for tensor in op.operands), default=-1)
        ready |= dict.fromkeys(op.outputs, places[op])
    return sorted(places, key=places.__getitem__)
