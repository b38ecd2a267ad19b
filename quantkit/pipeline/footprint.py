"""Counts where a model's bytes, arithmetic and RAM go, from its graph alone."""

from collections.abc import Hashable, Iterable
from typing import Any

from quantkit.errors import listed
from quantkit.formats.index_metadata import OFFLINE_PLAN
from quantkit.graph.constants import stored_bytes
from quantkit.graph.interface import entries_of
from quantkit.graph.lookup_tables import DECODE
from quantkit.graph.memory import Scratch, alive_at, needed_bytes, ram_bytes, scratch_bytes
from quantkit.graph.model import Model, Op, Subgraph, Tensor, reachable
from quantkit.plan.work import multiplications
from quantkit.results.footprint import Footprint, LiveAt, Peak, SignatureCost, TensorInfo

# These turn a constant from the form that is stored into the one that a layer reads.
_EXPANDING = ("DEQUANTIZE", "DENSIFY")


def op_costs(model: Model) -> dict[Op, dict[str, Any]]:
    """For each op, the fields of an OpInfo that give its shapes, weights and arithmetic."""
    # An expanded constant counts for the op that reads it, at the size that is stored.
    stored_as: dict[Tensor, Tensor] = {}
    found = {}
    for op in model.ops():
        sources = [stored_as.get(tensor, tensor) for tensor in op.operands]
        if op.kind in _EXPANDING and op.outputs and sources and sources[0].data is not None:
            stored_as[op.output] = sources.pop(0)
        found[op] = {
            "input_shapes": tuple(tensor.shape for tensor in sources if tensor.data is None),
            "output_shapes": tuple(tensor.shape for tensor in op.outputs),
            "weight_bytes": _distinct_bytes(sources),
            "multiply_adds": multiplications(op),
        }
    return found


def _distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """Tensors may share a buffer, even with other shapes. The scales of blocks are weights too."""
    sizes: dict[Hashable, int] = {}
    for tensor in tensors:
        scales = tensor.quantization.detail_tensors.values() if tensor.quantization else ()
        for one in (tensor, *scales):
            if one.data is not None:
                sizes[one.data.ctypes.data, one.data.nbytes] = stored_bytes(one)
    return sum(sizes.values())


class LiveRam:
    """The bytes of the activations that are alive at each op. A caller's stay alive while the subgraph runs.

    Micro's kernels take their scratch buffers from the same arena, so for that runtime they count too.
    """

    def __init__(self, model: Model, runtime: str) -> None:
        self.scratch: Scratch = scratch_bytes if runtime == "micro" else lambda op: 0
        self._model = model
        self._own = {subgraph: needed_bytes(subgraph, self.scratch) for subgraph in model.subgraphs}
        self._with_called: dict[Subgraph, list[int]] = {}

    def along(self, subgraph: Subgraph) -> list[int]:
        """For each op, with the peak of the subgraphs that it calls."""
        if subgraph not in self._with_called:
            self._with_called[subgraph] = [
                own + max(map(self.highest, op.subgraphs.values()), default=0)
                for op, own in zip(subgraph.ops, self._own[subgraph], strict=True)
            ]
        return self._with_called[subgraph]

    def highest(self, subgraph: Subgraph) -> int:
        return max(self.along(subgraph), default=0)

    def by_op(self) -> dict[Op, int]:
        """With what its callers hold, too. Of several callers, the one that holds the most counts."""
        for subgraph in self._model.subgraphs:
            self.along(subgraph)
        held = dict.fromkeys(self._model.subgraphs, 0)
        found = {}
        # A subgraph is finished after all that it calls, so in reverse its callers come first.
        for subgraph, totals in reversed(self._with_called.items()):
            for op, own, total in zip(subgraph.ops, self._own[subgraph], totals, strict=True):
                found[op] = held[subgraph] + total
                for called in op.subgraphs.values():
                    held[called] = max(held[called], held[subgraph] + own)
        return found

    def peak(self, subgraph: Subgraph) -> tuple[Op, list[Tensor]]:
        """The innermost op at its peak, and the tensors that are alive there."""
        position = self.along(subgraph).index(self.highest(subgraph))
        op = subgraph.ops[position]
        alive = alive_at(subgraph, position)
        if called := [inner for inner in op.subgraphs.values() if inner.ops]:
            op, inside = self.peak(max(called, key=self.highest))
            alive = [*inside, *alive]
        return op, alive


def footprint_of(model: Model, runtime: str) -> Footprint:
    ram = LiveRam(model, runtime)
    counted: dict[Subgraph, int] = {}
    entries = [(entry.signature, model.subgraphs[entry.subgraph]) for entry in entries_of(model)]
    costs = tuple(SignatureCost(name, _call_work(graph, counted), ram.highest(graph)) for name, graph in entries)
    widest = max((graph for _, graph in entries), key=ram.highest)
    peak = None
    if widest.ops:
        op, alive = ram.peak(widest)
        tensors = [_described(tensor, op) for tensor in alive]
        if scratch := ram.scratch(op):
            tensors.append(TensorInfo("", "uint8", (scratch,), scratch, "scratch"))
        tensors.sort(key=lambda tensor: -tensor.size_bytes)
        peak = Peak(op.key, op.type, op.name, ram.highest(widest), tuple(tensors))
    return Footprint(
        weight_bytes=_distinct_bytes(tensor for subgraph in model.subgraphs for tensor in subgraph.tensors()),
        multiply_adds=max(cost.multiply_adds for cost in costs),
        peak=peak,
        state_bytes=_state_bytes(model),
        signatures=costs,
        caveats=_caveats(model),
        _along=tuple(LiveAt(op.type, op.name, n) for op, n in zip(widest.ops, ram.along(widest), strict=True)),
    )


def _described(tensor: Tensor, op: Op) -> TensorInfo:
    role = "output" if tensor in op.outputs else "input" if tensor in op.operands else "waiting"
    return TensorInfo(tensor.name, tensor.dtype, tensor.shape, ram_bytes(tensor), role)


def _call_work(subgraph: Subgraph, counted: dict[Subgraph, int]) -> int:
    """The multiply-adds of one run. `counted` keeps those of the subgraphs seen so far, which many ops may call."""
    if subgraph not in counted:
        total = 0
        for op in subgraph.ops:
            called = [_call_work(inner, counted) for inner in op.subgraphs.values() if op.kind != "CALL_ONCE"]
            total += multiplications(op) + (max(called, default=0) if op.kind == "IF" else sum(called))
        counted[subgraph] = total
    return counted[subgraph]


def _state_bytes(model: Model) -> int:
    """A resource variable has no shape of its own, so it takes that of the largest value that it is given."""
    names: dict[Tensor, Hashable] = {
        op.output: (op.options.get("container") or b"", op.options.get("sharedName") or b"")
        for op in model.ops()
        if op.kind == "VAR_HANDLE" and op.outputs
    }
    sizes: dict[Hashable, int] = {}
    for op in model.ops():
        sizes |= {tensor: ram_bytes(tensor) for tensor in op.operands if tensor.is_variable}
        if op.kind == "ASSIGN_VARIABLE" and len(op.operands) == 2 and (name := names.get(op.operands[0])):
            sizes[name] = max(sizes.get(name, 0), ram_bytes(op.operands[1]))
    return sum(sizes.values())


def _caveats(model: Model) -> tuple[str, ...]:
    ops = [op for subgraph in reachable(model.entry_subgraphs()) for op in subgraph.ops]
    found = []
    if not all(tensor.is_static for op in ops for tensor in (*op.operands, *op.outputs)):
        found.append("Some sizes may change. The figures are for the shapes in the file.")
    if any(op.kind == "WHILE" for op in ops):
        found.append("The multiply-adds count one turn of each loop.")
    if custom := sorted({op.type for op in ops if op.kind == "CUSTOM"} - {DECODE}):
        found.append(f"The arithmetic and scratch memory of {listed(custom, 3)} are not known.")
    if OFFLINE_PLAN in dict(model.metadata):
        found.append("The file has a memory plan, in which tensors may overlap.")
    return tuple(found)
