"""Turns the precisions of nodes into a choice for each op, with the form of its weights."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.graph.model import Model, Op
from quantkit.ops.table import CASTS, CONTROL_FLOW, WEIGHT_AXES
from quantkit.passes.inlining import COMPOSITE, DECOMPOSITION
from quantkit.plan.nodes import Network, Node
from quantkit.plan.plan import Choice
from quantkit.plan.precisions import Precisions
from quantkit.plan.reasons import Cause, Ground, Reason, because
from quantkit.plan.requests import OpRequest
from quantkit.plan.weight_formats import delicate_layers, float_compute_choice, layer_choice
from quantkit.recipe import INTEGER_SCHEMES


def choices_of(
    model: Model, network: Network, requests: Mapping[Op, OpRequest], precisions: Precisions
) -> dict[str, Choice]:
    """By the op's key."""
    delicate = delicate_layers(network, requests)
    choices: dict[str, Choice] = {}
    for node in network.nodes:
        if node.op.kind in CASTS:
            continue
        request = requests[node.op]
        cause = precisions.causes.get(node)
        if dtype := precisions.dtypes.get(node):
            choice = _integer_choice(node, dtype, request, cause, delicate.get(node.op))
        else:
            choice = _float_choice(node, request, cause, delicate.get(node.op))
        has_8_bits = node.op.kind in WEIGHT_AXES and not node.layer and choice.precision not in ("float", "float16")
        if has_8_bits and request.weight_bits < 8 and node.op.kind != "BATCH_MATMUL":
            choice = replace(choice, cause=choice.cause or because(Reason.ONLY_8_BITS))
        for op in node.ops:
            # A loop or branch counts as float if any of its slots is.
            if op.key not in choices or choices[op.key].precision != "float":
                choices[op.key] = choice
    # A composite that stays whole is one op to its runtime, so the ops of its decomposition are not listed.
    composed = (op.subgraphs[DECOMPOSITION] for op in model.ops() if op.kind == COMPOSITE)
    inline = {*network.subgraphs, *composed}
    for op in (op for subgraph in model.subgraphs if subgraph not in inline for op in subgraph.ops):
        if op.float_inputs() or op.float_outputs():
            choices[op.key] = Choice("float", cause=because(Reason.OUTSIDE_THE_FLOW))
    return choices


def _integer_choice(node: Node, dtype: str, request: OpRequest, cause: Cause | None, delicate: Cause | None) -> Choice:
    if node.layer and node.multiplies and (choice := layer_choice(node.layer, dtype, request, delicate)):
        return replace(choice, cause=cause or choice.cause)
    return Choice(dtype, cause=cause)


def _float_choice(node: Node, request: OpRequest, cause: Cause | None, delicate: Cause | None) -> Choice:
    if request.precision == "float" or (cause and cause.reason.ground is Ground.GIVEN):
        return Choice("float", cause=cause or because(Reason.RULE))
    if request.precision not in INTEGER_SCHEMES:
        if node.op.kind in CONTROL_FLOW:
            return Choice("float")
        return float_compute_choice(node, request, request.precision, delicate)
    if cause is None:  # It was asked for integers and no rule objected, so another op of its node was not.
        return Choice("float", cause=because(Reason.SHARED_VARIABLE))
    if cause.reason is Reason.DECODING_HALF:
        return replace(float_compute_choice(node, request, "dynamic", delicate), cause=cause)
    if _stores_weights_narrow(node, request, cause):
        return replace(float_compute_choice(node, request, "weight-only", delicate), cause=cause)
    return Choice("float", cause=cause)


def _stores_weights_narrow(node: Node, request: OpRequest, cause: Cause) -> bool:
    """Whether the file can still be small, although the node's activations stay float."""
    if cause.reason.ground in (Ground.UNSEEN, Ground.EXACTNESS):
        return False  # No sample checks an op that never ran, and any rounding changes an index.
    if node.layer and node.layer.is_lookup:
        return True
    return node.op.kind in WEIGHT_AXES and request.target.expands_weights_once
