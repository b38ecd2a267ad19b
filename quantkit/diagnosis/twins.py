"""Finds the float model's tensors and ops in a quantized model, by name and then by their place in the graph."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from quantkit.evaluation.matching import Aligned
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor
from quantkit.ops.table import CASTS, calls_inline

# What quantizers append to the integer twin of a tensor that keeps its name.
_TWIN_SUFFIX = re.compile(r"([/_](u?int8|int16|float32|quantized|dequant))+$")
# The ops that a quantizer may add to take values into or out of equalized units.
_ADAPTERS = ("MUL", "ADD", "SUB")


@dataclass
class Matches:
    """From parts of the float model to parts of the quantized one."""

    tensors: dict[Tensor, Tensor] = field(default_factory=dict)
    """To the first integer form, where there is one."""
    ops: dict[Op, Op] = field(default_factory=dict)
    subgraphs: dict[Subgraph, Subgraph] = field(default_factory=dict)
    rescaled: set[Tensor] = field(default_factory=set)
    """The float model's tensors that pass through an added MUL or ADD."""


def match(model: Model, quantized: Model, aligned: Aligned) -> Matches:
    """Starts from the inputs of each entry point, and follows both graphs."""
    found = Matches()
    for subgraph, entry in zip(model.entry_subgraphs(), aligned.program.entries, strict=True):
        partner = quantized.subgraphs[entry.subgraph]
        inputs = [subgraph.inputs[source] for source in entry.input_sources] or subgraph.inputs
        _Matcher(subgraph, partner, found).run(inputs)
    return found


def _activations(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.operands if tensor.data is None and not tensor.is_variable]


def _plain_name(tensor: Tensor) -> str:
    return _TWIN_SUFFIX.sub("", tensor.name)


class _Matcher:
    """Matches one subgraph with its partner, op by op in running order."""

    def __init__(self, subgraph: Subgraph, partner: Subgraph, found: Matches) -> None:
        self._subgraph = subgraph
        self._partner = partner
        self._found = found
        self._edges = Edges(partner)
        self._written: dict[Tensor, Tensor] = {}
        self._taken: set[Op] = set()
        self._names = {_plain_name(tensor) for op in subgraph.ops for tensor in op.outputs}
        self._named: dict[str, list[Op]] = defaultdict(list)
        for op in partner.ops:
            if op.outputs and op.kind not in CASTS:
                self._named[_plain_name(op.output)].append(op)

    def run(self, inputs: list[Tensor]) -> None:
        self._found.subgraphs[self._subgraph] = self._partner
        self._pair(inputs, self._partner.inputs)
        for op in self._subgraph.ops:
            if op.outputs and op.kind not in CASTS and (twin := self._twin(op)):
                self._taken.add(twin)
                self._pair(op.outputs, twin.outputs)
                if twin.kind == op.kind:
                    self._found.ops[op] = twin
                    self._descend(op, twin)
        for tensor, written in self._written.items():
            self._found.tensors[tensor] = self._stored(tensor, written)

    def _pair(self, ours: list[Tensor], theirs: list[Tensor]) -> None:
        if len(ours) == len(theirs):
            self._written |= {a: b for a, b in zip(ours, theirs, strict=True) if a.shape == b.shape}

    def _descend(self, op: Op, twin: Op) -> None:
        """Match the subgraphs that a loop or a branch calls."""
        for option, called in op.subgraphs.items() if calls_inline(op) else ():
            if option in twin.subgraphs and called not in self._found.subgraphs:
                _Matcher(called, twin.subgraphs[option], self._found).run(called.inputs)

    def _twin(self, op: Op) -> Op | None:
        """The best evidence wins: name and place together, then a unique name, then the place alone."""

        def fitting(ops: Iterable[Op]) -> list[Op]:
            return [o for o in ops if o not in self._taken and o.outputs and o.output.shape == op.output.shape]

        name = _plain_name(op.output)
        named = fitting(self._named[name]) if name else []
        placed = [other for other in fitting(self._readers(op)) if other.type == op.type]
        named_and_placed = [other for other in named if other in placed]
        named_alike = [other for other in named if other.type == op.type]
        only_one_named = named_alike if len(named) == 1 else []
        # An op that bears another layer's name is that layer's twin.
        unclaimed = [o for o in placed if not (own := _plain_name(o.output)) or own not in self._names]
        return next(iter(named_and_placed or only_one_named or unclaimed or named_alike or named), None)

    def _readers(self, op: Op) -> list[Op]:
        """The ops that read the twins of all of this one's matched inputs."""
        wanted = [self._written[tensor] for tensor in _activations(op) if tensor in self._written]
        sets = [self._reached(tensor) for tensor in wanted]
        return [reader for reader in sets[0] if all(reader in others for others in sets[1:])] if sets else []

    def _reached(self, tensor: Tensor) -> list[Op]:
        """The tensor's readers, also those behind casts and added ops."""
        readers = list(self._edges.consumers[tensor])
        for reader in readers:
            if reader.kind in CASTS or self._is_added(reader):
                readers += self._edges.consumers[reader.output]
        return readers

    def _is_added(self, op: Op) -> bool:
        """Whether it could be an op that takes values into or out of equalized units."""
        return op.kind in _ADAPTERS and op not in self._taken and len(_activations(op)) == 1

    def _stored(self, tensor: Tensor, written: Tensor) -> Tensor:
        """The first integer form of what an op wrote, or else that float tensor itself."""
        readers = [op for op in self._reached(written) if op.kind in CASTS or self._is_added(op)]
        if any(op.kind in _ADAPTERS for op in readers):
            self._found.rescaled.add(tensor)
        if not written.is_float:
            return written
        return next((op.output for op in readers if op.output.affine), written)
