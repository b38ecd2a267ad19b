"""Makes a target of a profile: the CPU runtime's target, steered towards the forms that the accelerator takes."""

from dataclasses import replace
from functools import partial

from quantkit.ops.forms import Granularity, WeightFormat
from quantkit.ops.layers import Layer
from quantkit.targets.deployment import Deployment, Findings, Trial
from quantkit.targets.placement import place_ops
from quantkit.targets.profiles import Profile
from quantkit.targets.target import Target


def profiled_target(profile: Profile, cpu: Target) -> Target:
    """Whatever the accelerator does not take still runs on the CPU, so the CPU's limits hold for every op."""
    accelerated = {
        precision: frozenset(kind for kind, limits in profile.ops.items() if precision in limits.precisions)
        for precision in ("float", "int8", "int16")
    }
    return replace(
        cpu,
        name=profile.name,
        precisions=tuple(precision for precision, kinds in accelerated.items() if kinds),
        weight_limits=partial(_weight_limits, profile, cpu),
        prefers_integers=cpu.prefers_integers or not accelerated["float"],
        accelerated=accelerated,
        # What is fast on the CPU says nothing of the accelerator.
        faster_in_float=(),
        prepare=lambda model, scheme: None,
        examine=partial(_examine, profile, cpu),
    )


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


def _examine(profile: Profile, cpu: Target, trial: Trial) -> Findings:
    on_cpu, partitions = place_ops(trial.graph, profile)
    warnings = [
        f"The compiler for {profile.name} was NOT RUN. What it leaves on the CPU is predicted from its profile. "
        f"{profile.note}".strip()
    ]
    if not partitions:
        warnings.append(f"{profile.name} would take NO OP of this model.")
    deployment = Deployment(
        unaccelerated=on_cpu,
        arena_bytes=cpu.examine(trial).deployment.arena_bytes,
        accelerator=profile.name,
        partitions=partitions,
    )
    return Findings(deployment, tuple(warnings))
