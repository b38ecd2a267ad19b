"""Plans that do not give what the user asked for."""

from quantkit.calibration.errors import QuantkitError, listed
from quantkit.graph.model import Op
from quantkit.plan.obstacles import NEVER_RAN
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.recipe import INTEGER_SCHEMES, Recipe

NO_CALIBRATION_SCHEMES = "--scheme dynamic, weight-only or float16"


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
    if recipe.scheme in INTEGER_SCHEMES:
        return
    if not any(choice.precision == recipe.scheme for choice in choices.values()):
        if denied := [op for op, choice in choices.items() if choice.reason.startswith(plan.runtime)]:
            raise QuantkitError(
                f"The target cannot run --scheme {recipe.scheme}: {described(denied, 3)}\nUse --scheme int8."
            )
        layers = [node.layer for node in planner.network.nodes if node.layer]
        if layers and not any(layer.weights.is_float for layer in layers):
            raise QuantkitError(
                "The model's weights are already quantized. Give the float model, or use --scheme int8."
            )
