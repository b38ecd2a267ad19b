"""Predicts from a profile which ops an accelerator takes, and how many partitions they form."""

from collections.abc import Collection, Iterator
from itertools import dropwhile

from quantkit.formats.parts import part_named
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.constants import real_values
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor, reachable
from quantkit.ops.table import weight_spec
from quantkit.passes.inlining import COMPOSITE, composite_name
from quantkit.targets.deployment import CpuOp
from quantkit.targets.profiles import Limits, Profile

_PRECISIONS = {"float32": "float", "float16": "float", "uint8": "int8"}


def place_ops(model: Model, profile: Profile) -> tuple[tuple[CpuOp, ...], int]:
    """The ops that fall back to the CPU, and the number of partitions."""
    on_cpu: list[CpuOp] = []
    partitions = 0
    # A language model's parts have no work for it. A composite that it takes needs no decomposition.
    helpers = {signature.subgraph for signature in model.signatures if part_named(signature.part)}
    compiled = [subgraph for subgraph in model.entry_subgraphs() if subgraph not in helpers]
    for subgraph in reachable(compiled, lambda op: composite_name(op) not in profile.composites):
        refusals = _refusals(subgraph, profile)
        for op, number in _partition_numbers(refusals).items():
            if profile.max_partitions and partitions + number > profile.max_partitions:
                refusals[op] = f"it would be beyond the limit of {profile.max_partitions} partition(s)"
        partitions += max(_partition_numbers(refusals).values(), default=0)
        on_cpu += [CpuOp(op.type, op.name, reason) for op, reason in refusals.items() if reason]
    return tuple(on_cpu), partitions


def _partition_numbers(refusals: dict[Op, str]) -> dict[Op, int]:
    """The earliest partition, counted from 1, in which each accepted op can run.

    A partition runs as one call, so it cannot wait for the CPU. An op must therefore go into a later partition if
    its input went from the accelerator through the CPU. Branches that do not depend on each other share one.
    """
    numbers: dict[Op, int] = {}
    earliest: dict[Tensor, int] = {}  # The first partition that can read each tensor.
    finished: dict[Tensor, int] = {}  # The last partition that each tensor depends on.
    for op, refusal in refusals.items():
        if refusal:
            last = max((finished.get(tensor, 0) for tensor in op.operands), default=0)
            earliest |= dict.fromkeys(op.outputs, last + 1)
        else:
            last = max((earliest.get(tensor, 1) for tensor in op.operands), default=1)
            earliest |= dict.fromkeys(op.outputs, last)
            numbers[op] = last
        finished |= dict.fromkeys(op.outputs, last)
    return numbers


def _refusals(subgraph: Subgraph, profile: Profile) -> dict[Op, str]:
    """For each op in order, why the accelerator does not take it; empty if it does."""
    producers = Edges(subgraph).producer
    computed = set(subgraph.inputs)
    refusals = {}
    for op in subgraph.ops:
        if op.kind == "DEQUANTIZE" and op.input(0) not in computed and op.input(0) not in producers:
            continue  # Stored weights are expanded at load, and are constants from then on.
        computed.update(op.outputs)
        is_unknown = op.kind == COMPOSITE and profile.composites and composite_name(op) not in profile.composites
        limits = None if is_unknown else profile.ops.get(op.type)
        refusals[op] = next(_breaches(op, limits, computed), "") if limits else "the profile does not list this op"
    return refusals


def _breaches(op: Op, limits: Limits, computed: Collection[Tensor]) -> Iterator[str]:
    """Each limit that the op exceeds. `computed` are the tensors that are not constants."""
    activations = [tensor for tensor in (*op.operands, *op.outputs) if tensor in computed]
    # Indices and masks beside real values do not count. An op on nothing else is judged by their types.
    reals = [tensor for tensor in activations if tensor.quantization or tensor.dtype.startswith("float")]
    for tensor in reals or activations:
        precision = _PRECISIONS.get(tensor.dtype, tensor.dtype)
        if precision not in limits.precisions:
            yield f"it works in {precision}"
    for tensor in activations:
        yield from _shape_breaches(tensor, limits)
    if op.activation and not limits.fused_activations:
        yield "it has a fused activation"
    constants = [t for t in op.operands if t.data is not None and (t.quantization or t.is_float)]
    if constants and not limits.constant_inputs and (len(op.operands) > 2 or real_values(constants[0]).any()):
        yield "it reads a constant, other than zeros beside one input"
    spec = weight_spec(op)
    if spec and op.input(spec.position) in computed:
        yield "its weights are not constants"
    elif spec:
        yield from _weight_breaches(op.input(spec.position), limits)


def _shape_breaches(tensor: Tensor, limits: Limits) -> Iterator[str]:
    inner_shape = list(dropwhile(lambda size: size == 1, tensor.shape))
    if limits.max_rank and len(tensor.shape) > limits.max_rank:
        yield f"it has a tensor of rank {len(tensor.shape)}, and the limit is {limits.max_rank}"
    if limits.max_inner_rank and len(inner_shape) > limits.max_inner_rank:
        yield f"it has a tensor of shape {list(tensor.shape)}, and only the last {limits.max_inner_rank} may exceed 1"
    if limits.max_elements and tensor.size > limits.max_elements:
        yield f"it has a tensor of {tensor.size} elements, and the limit is {limits.max_elements}"
    # Compilers take a free batch axis at its stored size.
    if not limits.dynamic_shapes and -1 in (tensor.shape_signature or ())[1:]:
        yield "it has a dynamic shape"


def _weight_breaches(weights: Tensor, limits: Limits) -> Iterator[str]:
    table = weights.quantization
    if table is None:
        return
    bits = PACKED_BITS.get(weights.dtype, 8)
    if bits not in limits.weight_bits:
        yield f"its weights have {bits} bits"
    if table.details:
        granularities = {"block"}
    elif (table.scales != table.scales[0]).any():
        granularities = {"channel"}
    else:
        # Depthwise layers repeat a single scale for each channel, and a layer may have only one channel.
        granularities = {"tensor", "channel"} if len(table.scales) > 1 or weights.shape[0] == 1 else {"tensor"}
    if granularities.isdisjoint(limits.granularity):
        yield f"its weights have a scale per {min(granularities)}"
