"""What the user should know about a plan."""

from quantkit.errors import listed
from quantkit.plan.decisions import Decision
from quantkit.plan.precisions import Precisions
from quantkit.plan.reasons import Reason


def plan_warnings(precisions: Precisions) -> list[str]:
    return [*map(_overruled, precisions.overruled), *_never_ran(precisions)]


def _overruled(decision: Decision) -> str:
    ops = [node.op for node in decision.nodes]
    if decision.cause.reason is Reason.UNEVEN_PARTS:
        return (
            f"{ops[0].type} {ops[0].name} joins parts of very different size under one scale, so the "
            "small ones lose precision. Use --io float without --integer-only, or export the parts as separate "
            "outputs, or scale them alike."
        )
    return (
        f"{ops[-1].type} {ops[-1].name} runs in int8 although {decision.cause.message}. "
        "If accuracy suffers, give that region int16 in a recipe, or let `quantkit tune` do it."
    )


def _never_ran(precisions: Precisions) -> list[str]:
    unseen = [node.op for node, cause in precisions.causes.items() if cause.reason is Reason.NEVER_RAN]
    if not unseen:
        return []
    names = listed(dict.fromkeys(f"{op.type} {op.name}" for op in unseen), 4)
    return [
        f"Some ops stay float because a branch, loop or signature never ran on the samples: {names}. "
        "Add samples that reach them."
    ]
