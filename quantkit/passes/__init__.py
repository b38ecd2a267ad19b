"""Passes that keep the float function and make the graph easier to quantize."""

from collections.abc import Callable

from quantkit.graph.model import Model, Subgraph
from quantkit.passes.folding import fold_constants
from quantkit.passes.fusion import fuse_activations, fuse_biases
from quantkit.passes.gates import lower_gates
from quantkit.passes.inlining import inline_composites, unshare_subgraphs
from quantkit.passes.masks import simplify_masks
from quantkit.passes.requantizing import expand_weights
from quantkit.passes.screening import screen_options, screen_weights
from quantkit.passes.settings import Settings
from quantkit.passes.stacks import fix_stack_sizes
from quantkit.passes.substitution import substitute_ops
from quantkit.passes.trained import pair_casts

Pass = Callable[[Model, Settings], None]


def _on_each_subgraph(function: Callable[[Subgraph, Settings], None]) -> Pass:
    def run(model: Model, settings: Settings) -> None:
        for subgraph in model.subgraphs:
            function(subgraph, settings)

    return run


PASSES: tuple[Pass, ...] = (
    # Composites go first, so that every other pass sees the ops inside them.
    lambda model, settings: inline_composites(model, settings.keep_composite),
    # Each call site of a loop body or a branch then has ranges of its own.
    lambda model, settings: unshare_subgraphs(model),
    # The later passes read options, and trust them.
    _on_each_subgraph(screen_options),
    expand_weights,
    # The later passes look for constants.
    fold_constants,
    _on_each_subgraph(pair_casts),
    _on_each_subgraph(substitute_ops),
    _on_each_subgraph(lower_gates),
    _on_each_subgraph(simplify_masks),
    _on_each_subgraph(fix_stack_sizes),
    # Substitution makes new layers, so their weights are checked and their biases fused after it.
    _on_each_subgraph(screen_weights),
    _on_each_subgraph(fuse_biases),
    # An op with a fused activation can take no bias, so this is last.
    _on_each_subgraph(fuse_activations),
)


def run_passes(source: Model, settings: Settings) -> Model:
    """A copy in the form that the op table describes."""
    model = source.copy()
    for run in PASSES:
        run(model, settings)
    model.note_removed(source.ops())
    return model


def lower(source: Model, integers: bool = True) -> Model:
    """All passes but the fusion of activations, which changes no value, even by a bit."""
    return run_passes(source, Settings(integers=integers, fuses_activations=False))


def simplify(source: Model, integers: bool = True) -> Model:
    """All passes, for a model that no recipe comes with."""
    return run_passes(source, Settings(integers=integers))
