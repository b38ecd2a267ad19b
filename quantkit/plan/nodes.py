"""The model as the planner sees it: nodes that each read and write float tensors at one precision.

Most ops are a node. A WHILE or IF is one node per slot, and all accesses of a variable are one node.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from quantkit.analysis.norms import Norm, find_norms, variance_chains
from quantkit.graph.codes import SHAPE_READERS
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor, reachable
from quantkit.graph.traversal import connected
from quantkit.ops import recurrent
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import CLAMPS, COMPARISONS, CONTROL_FLOW, TABLE, VARIABLE_ACCESS, calls_inline
from quantkit.passes.composites import holds_weights

_SELECTIONS = ("WHERE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")


class Read(NamedTuple):
    """One port that reads a float tensor."""

    owner: str
    """The key of an op, or of the subgraph that returns the tensor."""
    position: int
    tensor: Tensor


@dataclass(eq=False)
class Node:
    ops: list[Op]
    reads: list[Read]
    writes: list[Tensor]
    tied: bool = False
    """Whether all its reads and writes must share one scale and zero point."""
    layer: Layer | None = None

    @property
    def op(self) -> Op:
        return self.ops[0]

    @property
    def multiplies(self) -> bool:
        """Whether it multiplies its input by weights, as every layer but a lookup does."""
        return self.layer is not None and not self.layer.is_lookup

    @property
    def is_heavy(self) -> bool:
        """Whether it does enough arithmetic to repay two casts."""
        return self.multiplies or self.op.kind in ("BATCH_MATMUL", *recurrent.FUSED)

    @property
    def activations(self) -> list[Tensor]:
        """The tensors that it reads, less the constants."""
        return list(dict.fromkeys(read.tensor for read in self.reads if read.tensor.data is None))


class Network:
    """The nodes of every subgraph that runs inline, and the float tensors between them."""

    def __init__(self, model: Model) -> None:
        self.entries = model.entry_subgraphs()
        self.subgraphs = reachable(self.entries, lambda op: calls_inline(op) or holds_weights(op))
        self.edges = Edges(*self.subgraphs)
        self.nodes = list(_nodes(self.subgraphs, self.edges))
        self.inputs = {tensor for subgraph in self.entries for tensor in subgraph.inputs}
        self.outputs = {tensor for subgraph in self.entries for tensor in subgraph.outputs}
        self.buffers = {port: buffer for buffer, port in model.buffer_ports() if port.is_float}
        """Only a language model has these."""
        decoders = [signature.subgraph for signature in model.signatures if signature.name in model.decoders]
        self.decoding = {op for subgraph in reachable(decoders) for op in subgraph.ops}
        """The ops of an encoder-decoder's second half."""
        self.parts = {signature.subgraph: signature.part for signature in model.signatures}
        self.writer = {tensor: node for node in self.nodes for tensor in node.writes}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.activations:
                self.readers[tensor].append(node)

    @cached_property
    def activations(self) -> list[Tensor]:
        """The float inputs, and then all that the nodes write, in running order."""
        return [*(tensor for entry in self.entries for tensor in entry.inputs if tensor.is_float), *self.writer]

    @cached_property
    def scale_groups(self) -> list[list[Tensor]]:
        """The float activations, grouped by the ops that keep one scale for their inputs and outputs."""
        return connected(self.activations, ([*node.activations, *node.writes] for node in self.nodes if node.tied))

    @cached_property
    def loop_conditions(self) -> set[Op]:
        """The ops that decide whether a loop goes on."""
        loops = [op for subgraph in self.subgraphs for op in subgraph.ops if op.kind == "WHILE"]
        return {op for loop in loops for op in loop.subgraphs["condSubgraphIndex"].ops}

    @cached_property
    def may_be_empty(self) -> set[Tensor]:
        """The tensors with as many values as some selection finds, which may be none."""
        found: set[Tensor] = set()
        for op in (op for subgraph in self.subgraphs for op in subgraph.ops):
            if op.kind in _SELECTIONS:
                found.update(op.outputs)
            elif not found.isdisjoint(op.operands):
                found.update(tensor for tensor in op.outputs if -1 in tensor.dimensions)
        return found

    @cached_property
    def norms(self) -> list[Norm]:
        return find_norms(self._node_of, self.edges)

    @cached_property
    def variance_nodes(self) -> set[Node]:
        """Those from a square to the root of its sum."""
        return self.nodes_of(op for chain in variance_chains(self._node_of, self.edges) for op in chain)

    @cached_property
    def _node_of(self) -> dict[Op, Node]:
        return {node.op: node for node in self.nodes}

    def nodes_of(self, ops: Iterable[Op]) -> set[Node]:
        """For ops that are one node each."""
        return {self._node_of[op] for op in ops}

    @cached_property
    def _places(self) -> dict[Node, int]:
        return {node: place for place, node in enumerate(self.nodes)}

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._places.__getitem__)

    def is_free_clamp(self, node: Node) -> bool:
        """Whether saturation can do its work, since nothing else needs the values that it cuts off."""
        return node.op.kind in CLAMPS and self.edges.only_consumer(node.op.input(0)) is node.op

    def before(self, node: Node) -> list[Node]:
        return [self.writer[tensor] for tensor in node.activations if tensor in self.writer]

    def after(self, node: Node) -> list[Node]:
        return [reader for tensor in node.writes for reader in self.readers[tensor]]


def _nodes(subgraphs: list[Subgraph], edges: Edges) -> Iterator[Node]:
    names = variable_names(subgraphs)
    variables: dict[object, Node] = {}
    for op in (op for subgraph in subgraphs for op in subgraph.ops):
        reads = [Read(op.key, position, tensor) for position, tensor in op.float_inputs()]
        if op.kind in SHAPE_READERS or not (reads or op.float_outputs()):
            continue
        if op.kind in CONTROL_FLOW:
            yield from (slot for slot in slots_of(op) if slot.reads[0].tensor.is_float)
        elif op.kind in VARIABLE_ACCESS:
            name = names.get(op.input(0))
            if name not in variables:
                variables[name] = Node([], [], [], tied=True)
                yield variables[name]
            variables[name].ops.append(op)
            variables[name].reads += reads
            variables[name].writes += op.outputs
        elif not (op.kind == "DEQUANTIZE" and op.input(0).data is not None):  # That is part of its reader's weights.
            yield _op_node(op, reads, edges)


def _op_node(op: Op, reads: list[Read], edges: Edges) -> Node:
    """Weights, biases and state are not among a node's reads, since their scales follow rules of their own."""
    layer = layer_of(op, edges)
    if layer and not layer.is_lookup:
        data = [read for read in reads if read.position == layer.spec.data]
        return Node([op], data, op.float_outputs(), layer=layer)
    if op.kind in recurrent.FUSED:
        return Node([op], reads[:1], op.float_outputs())
    if op.kind in COMPARISONS:  # A constant becomes a threshold on the other side's stored integers.
        return Node([op], [read for read in reads if read.tensor.data is None], [], tied=True)
    tied = op.kind in TABLE and TABLE[op.kind].tied
    return Node([op], reads, op.float_outputs(), tied, layer)


def slots_of(op: Op) -> Iterator[Node]:
    """The ports that copy one value across the boundaries of a WHILE or IF."""
    if op.kind == "WHILE":
        condition = op.subgraphs["condSubgraphIndex"]
        body = op.subgraphs["bodySubgraphIndex"]
        for slot, operand in enumerate(op.operands):
            reads = [Read(op.key, slot, operand), Read(body.key, slot, body.outputs[slot])]
            yield Node([op], reads, [condition.inputs[slot], body.inputs[slot], op.outputs[slot]], tied=True)
        return
    branches = list(op.subgraphs.values())
    for slot, operand in enumerate(op.operands[1:]):
        yield Node([op], [Read(op.key, slot + 1, operand)], [branch.inputs[slot] for branch in branches], tied=True)
    for slot, result in enumerate(op.outputs):
        yield Node([op], [Read(branch.key, slot, branch.outputs[slot]) for branch in branches], [result], tied=True)


def variable_names(subgraphs: list[Subgraph]) -> dict[Tensor, tuple[bytes, bytes]]:
    """The variable behind each handle, also where a handle is passed into a loop or a branch."""
    names: dict[Tensor, tuple[bytes, bytes]] = {}
    for op in (op for subgraph in subgraphs for op in subgraph.ops):
        if op.kind == "VAR_HANDLE":
            names[op.output] = (op.options.get("container") or b"", op.options.get("sharedName") or b"")
        elif op.kind in CONTROL_FLOW:
            for slot in slots_of(op):
                if (passed := slot.reads[0].tensor) in names:
                    names |= dict.fromkeys(slot.writes, names[passed])
    return names
