"""Channel equalization of a model whose gates and norms were first rewritten to let the factors through.

The rewrites add roundings, and gain little until the channels are equalized, so the two are judged together.
"""

import logging
from collections.abc import Iterator

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.equalization.algorithm import equalized_candidates, requests_for
from quantkit.algorithms.equalization.gate_layers import open_gates
from quantkit.algorithms.equalization.integer_norms import integer_norm
from quantkit.algorithms.equalization.stream_layers import free_stream, fuse_channel_arithmetic
from quantkit.analysis.norm_probe import find_norms
from quantkit.calibration.calibrator import calibrate_model
from quantkit.calibration.collect import Collected
from quantkit.graph.model import Model, Op, Subgraph
from quantkit.plan.planner import Planner
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.targets.catalog import target_of

logger = logging.getLogger(__name__)


def _propose(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    model = opened(context, current) if current.plan.written else None
    if model is None:
        return
    known = current.planner.observed
    samples = context.statistics_samples
    new = calibrate_model(
        model,
        samples,
        context.runner,
        context.evaluator.reference.entries,
        histograms=False,
        channels=True,
        known=known,
    )
    planner = Planner(model, {**known, **new}, current.planner.gains)
    plan = planner.plan(context.recipe, current.range_method)
    yield from equalized_candidates(context, planner, plan, context.collect(model, requests_for(planner, plan)))


def opened(context: Context, current: Candidate) -> Model | None:
    """A copy of the candidate's float model that computes the same function. None if it has nothing to rewrite."""
    model = current.planner.model.copy()
    before = list(model.ops())
    int8 = {key for key, choice in current.plan.choices.items() if choice.precision == "int8"}
    target = target_of(context.recipe)
    has_depthwise = target.runs_natively("DEPTHWISE_CONV_2D", "int8")
    for subgraph in model.entry_subgraphs():
        _rewrite_norms(subgraph, context, current, int8 if has_depthwise else set())
        if has_depthwise:
            # An NPU looks GELU up in a table as the layer before it writes, where its parts would be seven passes.
            open_gates(subgraph, int8, whole=target.compiled_away.get("int8", ()))
    return None if list(model.ops()) == before else model


def _rewrite_norms(subgraph: Subgraph, context: Context, current: Candidate, int8: set[str]) -> None:
    choices = current.plan.choices
    roots = (choices.get(op.key) for op in subgraph.ops if op.kind in ("RSQRT", "SQRT"))
    if not any(choice and choice.precision in INTEGER_SCHEMES for choice in roots):
        return
    ranges = current.planner.exact
    narrow = {op for op in subgraph.ops if op.key in int8}
    replacements: dict[Op, list[Op]] = {}
    int8_inputs = []
    for norm in find_norms(subgraph, context.runner):
        dtype, *others = {choices[op.key].precision for op in norm.ops}
        if others or dtype not in INTEGER_SCHEMES or (dtype == "int8" and not narrow.issuperset(norm.ops)):
            continue
        if not replacements.keys().isdisjoint(norm.ops):
            continue
        parts = integer_norm(norm, dtype, ranges[norm.variance.key], target_of(context.recipe).runs_natively)
        logger.info("The norm that ends in %s becomes %d %s ops.", norm.result.name, len(parts), dtype)
        replacements |= {op: [] for op in norm.ops} | {norm.ops[-1]: parts}
        if dtype == "int8":
            narrow.update(parts)
            int8_inputs.append(norm.data)
    subgraph.replace_ops(replacements)
    if int8_inputs:
        fuse_channel_arithmetic(subgraph, narrow)
        free_stream(subgraph, int8_inputs, ranges)


THROUGH_GATES_AND_NORMS = Algorithm(
    "channel equalization through gates and norms", _propose, trusted=lambda context: True
)
