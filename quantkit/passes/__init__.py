"""Passes and rules that keep the float function and make the graph easier to quantize.

A change to one op and its neighbours is a rule, in one of the lists here. Only a change that crosses subgraphs or
folds constants is a pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from quantkit.graph.model import Model, Op
from quantkit.graph.rewriting import apply_rules
from quantkit.passes import fusion, gates, masks, pools, substitution, trained
from quantkit.passes.canonical import canonicalize
from quantkit.passes.inlining import inline_composites, unshare_subgraphs
from quantkit.passes.requantizing import expand_weights
from quantkit.passes.screening import screen_options, screen_weights
from quantkit.passes.settings import PassSettings

WEIGHT_RULES = (
    substitution.builtin_transposed_convolution,
    substitution.matmul_as_dense,
    substitution.gather_as_lookup,
)
"""They make layers, whose weights can be quantized."""
ACTIVATION_RULES = (
    trained.casts_as_fake_quant,
    pools.global_pool,
    substitution.division,
    substitution.square,
    substitution.negation,
    substitution.dense_as_matmul,
    gates.gate_as_product,
    masks.broadcast_fills,
    masks.fill_as_broadcast,
    masks.cast_as_comparison,
)
"""They serve only a model that will have integer activations."""

# These run in integers as they are, so an accelerator that takes them but not their replacements keeps them.
_OPTIONAL = ("AVERAGE_POOL_2D", "BATCH_MATMUL", "GATHER")
# These run in float as they are, and their replacements are newer ops, which gain nothing unless they run in integers.
_ONLY_FOR_INTEGERS = ("FILL", "FULLY_CONNECTED")


def _suits_target(settings: PassSettings, op: Op, parts: Sequence[Op]) -> bool:
    kinds = [part.kind for part in parts]
    if op.kind in gates.gate_as_product.types:
        return not settings.runs_natively(op.kind) and all(map(settings.runs_natively, kinds))
    if op.kind in _ONLY_FOR_INTEGERS:
        return settings.forbids_float or all(map(settings.runs_natively, kinds))
    return op.kind not in _OPTIONAL or settings.allows_replacing(op.kind, kinds)


def _substitute(model: Model, settings: PassSettings) -> None:
    rules = WEIGHT_RULES + ACTIVATION_RULES if settings.integers else WEIGHT_RULES
    apply_rules(model, [replace(rule, accepts=partial(_suits_target, settings)) for rule in rules])


def _fuse(model: Model, settings: PassSettings) -> None:
    rules = [fusion.flat_bias, fusion.fuse_bias]
    if settings.canonical:
        rules.append(fusion.fuse_activation)
    # Signatures share their weights, and those that changed in one would be stored twice.
    if settings.canonical and settings.integers and len(model.entry_subgraphs()) == 1:
        rules += [fusion.fuse_gain, fusion.fuse_factor]
    apply_rules(model, rules, repeat=True)


PASSES: tuple[Callable[[Model, PassSettings], object], ...] = (
    # Composites go first, so that every other pass sees the ops inside them.
    lambda model, settings: inline_composites(model, settings.keep_composite),
    # Each call site of a loop body or a branch then has ranges of its own.
    lambda model, settings: unshare_subgraphs(model),
    # The later passes read options, and trust them.
    lambda model, settings: screen_options(model),
    expand_weights,
    canonicalize,
    _substitute,
    # Substitution makes new layers, so their weights are checked and their biases fused after it.
    lambda model, settings: screen_weights(model),
    _fuse,
    lambda model, settings: apply_rules(model, settings.target_rules),
)


def run_passes(source: Model, settings: PassSettings) -> Model:
    """A copy in the form that the op table describes."""
    model = source.copy()
    for run in PASSES:
        run(model, settings)
    model.note_removed(source.ops())
    return model
