"""Plans that do not give what the user asked for."""

from quantkit.errors import QuantkitError, listed
from quantkit.graph.model import Op
from quantkit.ops.forms import Granularity, WeightFormat
from quantkit.ops.layers import Layer
from quantkit.plan.obstacles import NEVER_RAN
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.plan.weights import form_refusal
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.targets.catalog import TARGETS

NO_CALIBRATION_SCHEMES = "--scheme dynamic, weight-only or float16"
_WEIGHT_SCHEMES = (*INTEGER_SCHEMES, "dynamic", "weight-only")


def refuse_if_unmet(planner: Planner, plan: Plan, recipe: Recipe) -> None:
    choices = {op: plan.choices[op.key] for op in planner.model.ops() if op.key in plan.choices}

    def described(ops: list[Op], most: int) -> str:
        return listed((f"\n  {op.type} {op.name}: {choices[op].reason or choices[op].precision}" for op in ops), most)

    if not planner.observed and (unseen := [op for op, choice in choices.items() if choice.reason == NEVER_RAN]):
        raise QuantkitError(
            f"The model carries no ranges for {len(unseen)} op(s), such as {unseen[0].type} {unseen[0].name}. "
            f"Give samples with --data or statistics with --stats, or use {NO_CALIBRATION_SCHEMES}."
        )
    floats = [op for op, choice in choices.items() if choice.precision not in INTEGER_SCHEMES]
    if recipe.integer_only and floats:
        raise QuantkitError(
            f"--integer-only cannot be met, since these ops would stay float: {described(floats, len(floats))}\n"
            "Leave the flag out, or take those ops out of the model."
        )
    _refuse_impossible_weights(planner, recipe)
    if recipe.scheme in INTEGER_SCHEMES:
        return
    if not any(choice.precision == recipe.scheme for choice in choices.values()):
        if denied := [op for op, choice in choices.items() if choice.reason.startswith(plan.runtime)]:
            raise QuantkitError(
                f"The target cannot run --scheme {recipe.scheme}: {described(denied, 3)}\n"
                "Use --scheme int8, or --target litert."
            )
        layers = [node.layer for node in planner.network.nodes if node.layer]
        if layers and not any(layer.weights.is_float for layer in layers):
            raise QuantkitError(
                "The model's weights are already quantized. Give the float model, or use --scheme int8."
            )


def _refuse_impossible_weights(planner: Planner, recipe: Recipe) -> None:
    """Single layers may fall back to a wider form, with a reason. A form that none can take is an error."""
    layers = [node.layer for node in planner.network.nodes if node.layer and node.layer.weights.is_float]
    bits, block_size, target = recipe.weight_bits, recipe.block_size or 0, recipe.target
    precisions = {recipe.scheme, *(rule.precision for rule in recipe.rules)}
    schemes = [scheme for scheme in _WEIGHT_SCHEMES if scheme in precisions]
    if bits == 8 or not layers or not schemes:
        return

    def possible(scheme: str, bits: int, block_size: int, target: str) -> bool:
        return not all(_refusal(layer, scheme, bits, block_size, target) for layer in layers)

    if any(possible(scheme, bits, block_size, target) for scheme in schemes):
        return
    scheme = recipe.scheme if recipe.scheme in schemes else schemes[0]
    if block_size:
        remedies = [f"--block-size {size}" for size in (32, 16) if possible(scheme, bits, size, target)]
        remedies.append("no --block-size")
    else:
        remedies = [f"--weight-bits {wider}" for wider in (4, 8) if possible(scheme, wider, 0, target)]
        remedies += [f"--scheme {other}" for other in _WEIGHT_SCHEMES if possible(other, bits, 0, target)]
    remedies += [f"--target {other}" for other in TARGETS if possible(scheme, bits, block_size, other)]
    largest = sorted(layers, key=lambda layer: -layer.weights.size)
    causes = (f"\n  {x.op.type} {x.op.name}: {_refusal(x, scheme, bits, block_size, target)}" for x in largest)
    wanted = f"{bits}-bit weights" + (f" in blocks of {block_size}" if block_size else "")
    raise QuantkitError(
        f"No layer can take {wanted} on {target}: {listed(causes, 3)}\nAny one of these would work: {listed(remedies)}."
    )


def _refusal(layer: Layer, scheme: str, bits: int, block_size: int, target: str) -> str:
    granularities: list[Granularity] = ["block"] if block_size else ["channel", "tensor"]
    precisions = ["dynamic"] if layer.is_lookup else [scheme, "weight-only"] if scheme == "dynamic" else [scheme]
    refusals = [
        form_refusal(layer, precision, WeightFormat(bits, granularity, block_size), target)
        for precision in precisions
        for granularity in granularities
    ]
    return refusals[0] if all(refusals) else ""
