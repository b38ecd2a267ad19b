"""Joins the ports that share parameters into groups, and gives each group its scale and zero point."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from quantkit.graph.model import Tensor
from quantkit.kernels.affine import Affine, Range, covering
from quantkit.ops import recurrent
from quantkit.ops.table import CASTS, TABLE
from quantkit.passes.trained import trained_grid, trained_range
from quantkit.plan.limits import least_output_scale
from quantkit.plan.nodes import Network, Node, Read

# Sharing a scale is free until it costs a tensor more than one bit; past that, a requantization is worth its time.
_TOLERATED_WIDENING = 2.0
_ROUNDS_TO_SETTLE = 20


@dataclass(eq=False)
class _Group:
    dtype: str
    range: Range
    pinned: Affine | None = None
    readers: int = 0
    """Reads of its tensors by anything outside the group."""
    least_scale: float = 0.0
    merged_into: "_Group | None" = None

    @property
    def affine(self) -> Affine:
        return self.pinned or covering(self.range, self.dtype, self.least_scale)


class Groups:
    """A tensor has one form for each type that it is wanted in. A tied node's reads join those where that is cheap."""

    def __init__(self, network: Network, dtypes: Mapping[Node, str], ranges: Mapping[str, Range], runtime: str) -> None:
        self._network, self._dtypes, self._ranges, self._runtime = network, dtypes, ranges, runtime
        self._groups: dict[Hashable, _Group] = {}

    def _find(self, member: Hashable) -> _Group:
        group = self._groups[member]
        while group.merged_into:
            group.merged_into = group.merged_into.merged_into or group.merged_into
            group = group.merged_into
        return group

    def _form(self, tensor: Tensor, dtype: str) -> _Group:
        if (tensor, dtype) not in self._groups:
            readers = len(self._network.readers[tensor]) + (tensor in self._network.outputs)
            self._groups[tensor, dtype] = _Group(dtype, self._ranges[tensor.key], readers=readers)
        return self._find((tensor, dtype))

    def pin(self, tensor: Tensor, affine: Affine) -> None:
        self._form(tensor, affine.dtype).pinned = affine

    def share(self, first: Tensor, second: Tensor, dtype: str) -> None:
        _merge(self._form(first, dtype), self._form(second, dtype))

    def _is_tied(self, node: Node) -> bool:
        by_kernel = node.tied or node.op.kind in CASTS or self._runtime in TABLE[node.op.kind].tied_on
        return by_kernel or self._network.is_free_clamp(node)

    def join(self) -> None:
        tied = [node for node in self._dtypes if self._is_tied(node)]
        for node, dtype in self._dtypes.items():
            if not self._is_tied(node) and (fixed := TABLE[node.op.kind].fixed.get(dtype)):
                self.pin(node.writes[0], fixed)
            elif node.op.kind == recurrent.SVDF:  # Its kernel leaves the RELU to a range that starts at zero.
                self.pin(node.writes[0], covering(self._ranges[node.writes[0].key], dtype))
        for node in tied:
            self._start(node, self._dtypes[node])
        # Chains first, so that each meeting point sees the whole of the groups that meet there.
        for node in sorted(tied, key=lambda node: len(node.activations) > 1 or bool(self._find(node).pinned)):
            for tensor in node.activations:
                source, own = self._form(tensor, self._dtypes[node]), self._find(node)
                if source is own or _worth_joining(source, own, len(node.activations) > 1):
                    _merge(source, own).readers -= 1

    def _start(self, node: Node, dtype: str) -> None:
        own = self._groups[node] = _Group(dtype, Range(0, 0), _given_affine(node, dtype))
        for read in node.reads:
            if read.tensor.data is not None:
                own.range = own.range.union(self._ranges[read.tensor.key])
        for tensor in node.writes:
            _merge(self._find(node), self._form(tensor, dtype))

    def settle(self) -> None:
        """Coarsen any scale that a kernel would abort on, given the scales before it."""
        for _ in range(_ROUNDS_TO_SETTLE):
            changed = False
            for node, dtype in self._dtypes.items():
                if self._is_tied(node):
                    continue
                for tensor in node.activations:
                    changed |= _raise(self._form(tensor, dtype), TABLE[node.op.kind].least_input_scale)
                least = least_output_scale(node, [self.read(node, read).scale for read in node.reads], dtype)
                for tensor in node.writes:
                    changed |= _raise(self._form(tensor, dtype), least)
            if not changed:
                return

    def affine(self, tensor: Tensor, dtype: str) -> Affine:
        return self._form(tensor, dtype).affine

    def read(self, node: Node, read: Read) -> Affine:
        if self._is_tied(node):
            return self._find(node).affine
        dtype = "int8" if read.position in TABLE[node.op.kind].int8_inputs else self._dtypes[node]
        return self.affine(read.tensor, dtype)


def _given_affine(node: Node, dtype: str) -> Affine | None:
    op = node.op
    if op.kind in CASTS:
        return op.output.affine if op.kind == "QUANTIZE" else op.input(0).affine
    if op.kind != "FAKE_QUANT":
        return None
    if dtype == "int8" and op.options["numBits"] == 8:
        grid = trained_grid(op).as_type(dtype)
        return replace(grid, zero_point=grid.zero_point + int(op.options.get("narrowRange", False)))
    return covering(trained_range(op), dtype)


def _merge(first: _Group, second: _Group) -> _Group:
    if first is not second:
        first.range, first.pinned = first.range.union(second.range), first.pinned or second.pinned
        first.readers += second.readers
        second.merged_into = first
    return first


def _worth_joining(source: _Group, own: _Group, has_other_sources: bool) -> bool:
    if source.pinned and own.pinned:
        return source.pinned == own.pinned
    joined = source.range.union(own.range)
    if pinned := source.pinned or own.pinned:
        free, slack = (own if source.pinned else source).range, 1.01 * pinned.scale
        if free.low < pinned.range.low - slack or free.high > pinned.range.high + slack:
            return False
        joined = pinned.range
    harms_source = not source.pinned and source.readers > 1 and joined.span > _TOLERATED_WIDENING * source.range.span
    harms_own = not own.pinned and has_other_sources and joined.span > _TOLERATED_WIDENING * own.range.span
    return not harms_source and not harms_own


def _raise(group: _Group, least_scale: float) -> bool:
    if group.pinned or not least_scale or group.affine.scale >= least_scale:
        return False
    group.least_scale = least_scale * 1.001
    return True
