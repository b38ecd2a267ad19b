"""Brings a graph into one form, whichever converter wrote it. The steps repeat until none changes anything."""

from quantkit.analysis.axes import hides_changing_sizes
from quantkit.analysis.elementwise import Prober
from quantkit.graph.model import Model, Subgraph, reachable
from quantkit.graph.rewriting import RewriteRule, apply_rules
from quantkit.ops.table import ELEMENTWISE, calls_inline
from quantkit.passes import arithmetic, identities, joins, layout, softmax
from quantkit.passes.activations import activation_rule
from quantkit.passes.constant_folding import fold_constants
from quantkit.passes.indices import index_rule
from quantkit.passes.settings import PassSettings

_FOR_ANY_SIZES = (identities.idle_op, identities.repeated_reshape, joins.grouped_as_depthwise)
_FOR_KNOWN_SIZES = (
    identities.neutral_operand,
    identities.whole_slice,
    identities.same_shape,
    identities.needless_transpose,
    identities.fixed_shape,
    joins.depthwise_in_pieces,
    joins.slice_of_join,
    softmax.softmax_in_pieces,
)


def canonicalize(model: Model, settings: PassSettings) -> None:
    fold_constants(model, settings)
    # A composite that stays whole keeps the decomposition that its runtime knows.
    subgraphs = reachable(model.entry_subgraphs(), calls_inline) if settings.canonical else []
    prober = Prober(settings.runner) if settings.runner and settings.integers else None
    steps = [(subgraph, rules) for subgraph in subgraphs for rules in _steps(model, subgraph, settings, prober)]
    while [subgraph for subgraph, rules in steps if apply_rules(subgraph, rules, repeat=True)]:
        fold_constants(model, settings)


def may_need_probes(subgraph: Subgraph) -> bool:
    """Whether the runtime might change its canonical form, which it never does for layers and moves alone."""
    return any(op.kind in (*ELEMENTWISE, "SHAPE") for op in subgraph.ops)


def skipped_notes(model: Model) -> tuple[str, ...]:
    """Says so if a prepared model has transposes that the rules could not be trusted to move."""
    unsure = filter(hides_changing_sizes, reachable(model.entry_subgraphs(), calls_inline))
    count = sum(op.kind == "TRANSPOSE" for subgraph in unsure for op in subgraph.ops)
    note = f"The file does not declare which sizes change, so {count} TRANSPOSE op(s) stay as they are."
    return (note,) if count else ()


def _steps(model: Model, subgraph: Subgraph, settings: PassSettings, prober: Prober | None) -> list[list[RewriteRule]]:
    """Sets of rules, in the order in which each best prepares for the next."""
    activations = [[activation_rule(prober, settings)]] if prober else []
    if hides_changing_sizes(subgraph):
        return [[*_FOR_ANY_SIZES], *activations]
    simplifying = [*_FOR_ANY_SIZES, *_FOR_KNOWN_SIZES]
    steps = [simplifying, *activations, [*simplifying, layout.move_transpose]]
    if prober:
        steps.append([index_rule(prober)])
    if settings.integers:
        steps.append([arithmetic.chain_of_constants])
    # Signatures share their weights, and a layer that is cut in one would be stored twice.
    if settings.integers and model.entry_subgraphs() == [subgraph]:
        steps.append([joins.slice_of_last_layer])
    return steps
