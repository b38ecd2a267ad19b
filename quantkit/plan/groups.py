"""Joins the ports that share parameters into groups, and gives each group its scale and zero point.

A tensor has one form for each type that it is wanted in. A tied node, such as a RESHAPE or a CONCATENATION, needs one
scale for all its ports. Its outputs always take that scale. Each input does too where that is cheap, and otherwise
keeps its own and is requantized on the way in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantkit.graph.model import Tensor
from quantkit.graph.traversal import DisjointSets
from quantkit.kernels.affine import SCALE_MARGIN, Affine, Range, covering
from quantkit.kernels.symmetric import levels
from quantkit.ops import recurrent
from quantkit.ops.table import CASTS, COMPARISONS, MAX_MULTIPLIER, TABLE
from quantkit.passes.trained import cast_affine, trained_grid, trained_range
from quantkit.plan.nodes import Network, Node, Read

# Sharing a scale is free until it costs a tensor more than one bit; past that, a requantization is worth its time.
_MAX_WIDENING = 2.0
# Fresh inputs leave the calibrated range now and then, and in 16 bits that clipping is most of the error. A quarter
# more range removes most of it. Twice the range cost 3 dB on a denoiser, whose smallest values need every bit.
INT16_HEADROOM = 1.25
# One round settles a graph with no loop. A loop feeds scales back, and could coarsen them for ever.
_MAX_ROUNDS = 20
# The algorithms may enlarge a layer's weights after its scales are chosen, so the kernel's limit is kept this far off.
_WEIGHT_HEADROOM = 2.0
# A sigmoid reaches 1, one step past the end of its fixed range. The rest is for rounding.
_STEPS_PAST_A_FIXED_RANGE = 1.01


@dataclass(eq=False)
class _Group:
    dtype: str
    range: Range
    pinned: Affine | None = None
    """Parameters that a kernel, the user or training fixed."""
    readers: int = 0
    """Reads of its tensors by anything outside the group."""
    least_scale: float = 0.0

    @property
    def affine(self) -> Affine:
        room = INT16_HEADROOM if self.dtype == "int16" else 1
        widened = Range(room * self.range.low, room * self.range.high)
        return self.pinned or covering(widened, self.dtype, self.least_scale)


class Groups:
    """Call `pin` and `share` first, then `join`, then `settle`. After that the parameters are final."""

    def __init__(self, network: Network, dtypes: Mapping[Node, str], ranges: Mapping[str, Range], runtime: str) -> None:
        self._network = network
        self._dtypes = dtypes
        self._ranges = ranges
        self._runtime = runtime
        self._sets: DisjointSets[_Group] = DisjointSets()
        self._of_form: dict[tuple[Tensor, str], _Group] = {}
        self._of_node: dict[Node, _Group] = {}

    def pin(self, tensor: Tensor, affine: Affine) -> None:
        self._form(tensor, affine.dtype).pinned = affine

    def share(self, first: Tensor, second: Tensor, dtype: str) -> None:
        self._merge(self._form(first, dtype), self._form(second, dtype))

    def join(self) -> None:
        """Pin the outputs that kernels fix, and group the ports of each tied node."""
        tied = [node for node in self._dtypes if self._is_tied(node)]
        for node, dtype in self._dtypes.items():
            if not self._is_tied(node) and (fixed := TABLE[node.op.kind].fixed.get(dtype)):
                self.pin(node.writes[0], fixed)
            elif node.op.kind == recurrent.SVDF:  # Its kernel leaves the RELU to a range that starts at zero.
                self.pin(node.writes[0], covering(self._ranges[node.writes[0].key], dtype))
        for node in tied:
            self._join_outputs(node)
        # Nodes with one input go first, so that a node with several, or with a fixed scale, judges whole groups.
        for node in sorted(tied, key=self._is_meeting_point):
            self._join_inputs(node)

    def settle(self) -> None:
        """Coarsen any scale that a kernel would abort on, given the scales before it."""
        free = [node for node in self._dtypes if not self._is_tied(node)]
        for _ in range(_MAX_ROUNDS):
            changes = [self._settle_node(node) for node in free]
            if not any(changes):
                return

    def affine(self, tensor: Tensor, dtype: str) -> Affine:
        """The parameters that the tensor is written with."""
        return self._form(tensor, dtype).affine

    def read(self, node: Node, read: Read) -> Affine:
        """The parameters that one port reads with."""
        if self._is_tied(node):
            return self._own(node).affine
        dtype = "int8" if read.position in TABLE[node.op.kind].int8_inputs else self._dtypes[node]
        return self.affine(read.tensor, dtype)

    def _form(self, tensor: Tensor, dtype: str) -> _Group:
        if (tensor, dtype) not in self._of_form:
            readers = len(self._network.readers[tensor]) + (tensor in self._network.outputs)
            self._of_form[tensor, dtype] = _Group(dtype, self._ranges[tensor.key], readers=readers)
        return self._sets.find(self._of_form[tensor, dtype])

    def _own(self, node: Node) -> _Group:
        return self._sets.find(self._of_node[node])

    def _merge(self, first: _Group, second: _Group) -> None:
        if first is not second:
            self._sets.union(first, second)
            first.range = first.range.union(second.range)
            first.pinned = first.pinned or second.pinned
            first.readers += second.readers

    def _is_tied(self, node: Node) -> bool:
        by_kernel = node.tied or node.op.kind in CASTS or self._runtime in TABLE[node.op.kind].tied_on
        return by_kernel or self._network.is_free_clamp(node)

    def _is_meeting_point(self, node: Node) -> bool:
        return len(node.activations) > 1 or self._own(node).pinned is not None

    def _join_outputs(self, node: Node) -> None:
        dtype = self._dtypes[node]
        own = self._of_node[node] = _Group(dtype, Range(0, 0), _given_affine(node, dtype))
        for read in node.reads:
            # A comparison has no output whose range would cover its inputs.
            if read.tensor.data is not None or node.op.kind in COMPARISONS:
                own.range = own.range.union(self._ranges[read.tensor.key])
        for tensor in node.writes:
            self._merge(self._own(node), self._form(tensor, dtype))

    def _join_inputs(self, node: Node) -> None:
        for tensor in node.activations:
            source = self._form(tensor, self._dtypes[node])
            own = self._own(node)
            if source is own or _worth_joining(source, own, len(node.activations) > 1):
                self._merge(source, own)
                source.readers -= 1

    def _settle_node(self, node: Node) -> bool:
        """Returns whether any scale changed."""
        dtype = self._dtypes[node]
        changed = False
        for tensor in node.activations:
            changed |= _coarsen(self._form(tensor, dtype), TABLE[node.op.kind].least_input_scale)
        input_scales = [self.read(node, read).scale for read in node.reads]
        least = _least_output_scale(node, input_scales, dtype)
        for tensor in node.writes:
            changed |= _coarsen(self._form(tensor, dtype), least)
        return changed


def _given_affine(node: Node, dtype: str) -> Affine | None:
    """The parameters that the source file fixes at this node."""
    op = node.op
    if op.kind != "FAKE_QUANT":
        return cast_affine(op)
    if dtype == "int8" and op.options["numBits"] == 8:
        grid = trained_grid(op).as_type(dtype)
        return replace(grid, zero_point=grid.zero_point + int(op.options.get("narrowRange", False)))
    return covering(trained_range(op), dtype)


def _worth_joining(source: _Group, own: _Group, has_other_sources: bool) -> bool:
    """Whether one scale can serve a tied node and one of its inputs without harming either."""
    if source.pinned and own.pinned:
        return source.pinned == own.pinned
    joined = source.range.union(own.range)
    if pinned := source.pinned or own.pinned:
        free = own.range if source.pinned else source.range
        slack = _STEPS_PAST_A_FIXED_RANGE * pinned.scale
        if free.low < pinned.range.low - slack or free.high > pinned.range.high + slack:
            return False
        joined = pinned.range
    harms_source = not source.pinned and source.readers > 1 and joined.span > _MAX_WIDENING * source.range.span
    harms_own = not own.pinned and has_other_sources and joined.span > _MAX_WIDENING * own.range.span
    return not harms_source and not harms_own


def _least_output_scale(node: Node, input_scales: Sequence[float], dtype: str) -> float:
    """The finest that the op's kernels accept, or 0 if they accept any."""
    if layer := node.layer:
        stored = layer.weights.quantization
        # The bits of float weights are not known here, so 4 are assumed.
        weight_scale = float(stored.scales.max()) if stored else layer.peak / levels(4)[1]
        return _WEIGHT_HEADROOM * input_scales[0] * weight_scale / MAX_MULTIPLIER
    rule = TABLE[node.op.kind].least_output_scale
    return rule(input_scales, dtype) if rule else 0.0


def _coarsen(group: _Group, least_scale: float) -> bool:
    """Returns whether the group's scale had to change."""
    if group.pinned or not least_scale or group.affine.scale >= least_scale:
        return False
    group.least_scale = least_scale * SCALE_MARGIN
    return True
