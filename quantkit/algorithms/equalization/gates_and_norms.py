"""Channel equalization of a model whose gates and norms were first rewritten to let the factors through.

The rewrites add roundings, and gain little until the channels are equalized, so the two are judged together.
"""

from collections.abc import Mapping

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.equalization.algorithm import equalized_candidate
from quantkit.algorithms.equalization.gate_layers import add_gate_layers
from quantkit.algorithms.equalization.integer_norms import write_norm
from quantkit.algorithms.equalization.stream_layers import add_stream_layers, fuse_channel_arithmetic
from quantkit.analysis.norm_probe import ProbedNorm, probe_norms
from quantkit.analysis.norms import ROOTS
from quantkit.calibration.calibrator import Calibrator
from quantkit.graph.model import Model, Op, Subgraph
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.kernels.affine import Range
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.targets.target import Target


def _propose(context: Context, current: Candidate) -> Candidate | None:
    model = _rewritten(context, current) if current.plan.written else None
    if model is None:
        return None
    known = current.planner.observed
    calibrator = Calibrator(model, context.runner, context.evaluator.reference.entries, channels=True, known=known)
    calibrator.observe(context.statistics_samples)
    calibrator.observe_held_out(context.samples.held)
    planner = Planner(model, {**known, **calibrator.observed}, current.planner.gains)
    plan = planner.plan(context.recipe, current.range_method)
    return equalized_candidate(context, planner, plan)


def _rewritten(context: Context, current: Candidate) -> Model | None:
    """A copy of the candidate's float model that computes the same function. None if it has nothing to rewrite."""
    model = current.planner.model.copy()
    before = list(model.ops())
    target = target_of(context.recipe)
    # In int8, both rewrites need depthwise layers.
    has_depthwise = target.runs_natively("DEPTHWISE_CONV_2D", "int8")
    int8 = {key for key, choice in current.plan.choices.items() if choice.precision == "int8" and has_depthwise}
    for subgraph in model.entry_subgraphs():
        norms = _integer_norms(subgraph, current.plan, int8, context.runner)
        rewrite_norms(subgraph, norms, current.planner.exact, int8, target)
        # An NPU looks GELU up in a table as the layer before it writes, where its parts would be seven passes.
        add_gate_layers(subgraph, int8, whole=target.compiled_away.get("int8", ()))
    return None if list(model.ops()) == before else model


def _integer_norms(subgraph: Subgraph, plan: Plan, int8: set[str], runner: Runner) -> dict[ProbedNorm, str]:
    """The norms whose ops are all planned in one integer type, with that type. No two share an op."""
    roots = (plan.choices.get(op.key) for op in subgraph.ops if op.kind in ROOTS)
    if not any(choice and choice.precision in INTEGER_SCHEMES for choice in roots):
        return {}
    found = {}
    taken: set[Op] = set()
    for norm in probe_norms(subgraph, runner):
        dtype, *others = {plan.choices[op.key].precision for op in norm.ops}
        if not others and (dtype == "int16" or norm.ops[0].key in int8) and taken.isdisjoint(norm.ops):
            found[norm] = dtype
            taken.update(norm.ops)
    return found


def rewrite_norms(
    subgraph: Subgraph, norms: Mapping[ProbedNorm, str], ranges: Mapping[str, Range], int8: set[str], target: Target
) -> None:
    """Writes each norm for its integer type. The streams that the int8 ones read also get layers to take factors."""
    by_last_op = {norm.ops[-1]: norm for norm in norms}
    int8 = set(int8)

    @rule(*{op.type for op in by_last_op}, scope="norm", when=lambda op: op in by_last_op)
    def integer_norm(op: Op, build: Rewrite) -> None:
        norm = by_last_op[op]
        dtype = norms[norm]
        build.remove(*norm.ops)
        write_norm(build, norm, dtype, ranges[norm.variance.key], target.runs_natively("BATCH_MATMUL", dtype))
        # Results list the norm under this key, and the root is the op that marks it as a norm.
        next(part for part in reversed(build.ops) if part.kind == "RSQRT").key = op.key
        if dtype == "int8":
            int8.update(part.key for part in build.ops)

    apply_rules(subgraph, [integer_norm])
    if int8_inputs := [norm.data for norm, dtype in norms.items() if dtype == "int8"]:
        fuse_channel_arithmetic(subgraph, int8)
        add_stream_layers(subgraph, int8_inputs, ranges)


THROUGH_GATES_AND_NORMS = Algorithm(
    "channel equalization through gates and norms", _propose, trusted=lambda context: True
)
