"""Makes a target of a profile: the CPU runtime's target, steered towards the forms that the accelerator takes."""

from dataclasses import replace
from functools import partial

from quantkit.errors import Kind, Notice
from quantkit.graph.model import Op
from quantkit.ops.layers import Granularity, Layer, WeightFormat
from quantkit.ops.table import CASTS
from quantkit.passes.inlining import COMPOSITE
from quantkit.targets.deployment import Deployment, Examination, TrialRun
from quantkit.targets.placement import place_ops
from quantkit.targets.plain_layers import unfuse_activation, ungroup
from quantkit.targets.profiles import Profile
from quantkit.targets.target import Target


def profiled_target(profile: Profile, cpu: Target) -> Target:
    """Whatever the accelerator does not take still runs on the CPU, so the CPU's limits hold for every op."""
    accelerated = {
        precision: frozenset(kind for kind, limits in profile.ops.items() if precision in limits.precisions)
        for precision in ("float", "int8", "int16")
    }
    # Every accelerator of integers has float at one end of its casts.
    computes_float = bool(accelerated["float"] - set(CASTS))
    takes_integers = COMPOSITE in accelerated["int8"] | accelerated["int16"]
    target = replace(
        cpu,
        name=profile.name,
        precisions=tuple(precision for precision, kinds in accelerated.items() if kinds - set(CASTS)),
        weight_limits=partial(_weight_limits, profile, cpu),
        prefers_integers=cpu.prefers_integers or not computes_float,
        integer_composites=profile.composites if takes_integers else (),
        decoder_scheme=profile.decoder_scheme,
        accelerated=accelerated,
        release=min(filter(None, (cpu.release, profile.release)), default=None),
        max_versions={kind: limits.max_version for kind, limits in profile.ops.items() if limits.max_version},
        # A compiler fixes the sizes, unless the profile says otherwise.
        resizes=cpu.resizes and any(limits.dynamic_shapes for limits in profile.ops.values()),
        # What is fast on the CPU says nothing of the accelerator.
        faster_in_float=(),
        float_rules=(),
        int8_rules=(),
        examine=partial(_examine, profile, cpu),
        # Its compiler plans the memory, and is not run.
        table_bits=(),
        plans_arena=False,
    )

    def is_too_new(op: Op) -> bool:
        return op.version > target.highest_version(op.kind)

    # Layers whose options need too new a version are written as ones that do not.
    older = tuple(replace(rule, scope="older").where(is_too_new) for rule in (ungroup, unfuse_activation))
    return replace(target, quantized_rules=cpu.quantized_rules + older)


def _weight_limits(profile: Profile, cpu: Target, layer: Layer, precision: str, form: WeightFormat) -> str:
    """Refuse a form that would send the layer to the CPU, if there is an 8-bit form that would not."""
    if refusal := cpu.weight_limits(layer, precision, form):
        return refusal
    limits = profile.ops.get(layer.op.kind)
    if limits is None or not layer.weights.is_float or 8 not in limits.weight_bits:
        return ""
    if precision == "weight-only":  # The accelerator sees the expanded weights.
        return ""
    granularities: list[Granularity] = ["channel", "tensor"]
    fallbacks = [WeightFormat(8, granularity) for granularity in granularities if granularity in limits.granularity]
    if all(cpu.weights_refusal(layer, precision, fallback) for fallback in fallbacks):
        return ""
    if form.bits not in limits.weight_bits:
        return f"{profile.name} does not take {form.bits}-bit weights for it"
    if form.granularity not in limits.granularity:
        return f"{profile.name} does not take a scale per {form.granularity} for it"
    return ""


def _examine(profile: Profile, cpu: Target, trial: TrialRun) -> Examination:
    on_cpu, partitions = place_ops(trial.graph, profile)
    text = (
        f"The compiler for {profile.name} was NOT RUN. What it leaves on the CPU is predicted from its profile. "
        f"{profile.note}".strip()
    )
    warnings = [Notice(Kind.NOT_CHECKED, text)]
    if not partitions:
        warnings.append(Notice(Kind.TARGET, f"{profile.name} would take NO OP of this model."))
    deployment = Deployment(
        unaccelerated=on_cpu,
        arena_bytes=cpu.examine(trial).deployment.arena_bytes,
        accelerator=profile.name,
        partitions=partitions,
    )
    return Examination(deployment, tuple(warnings))
