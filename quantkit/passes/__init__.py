"""Passes that keep the float function and make the graph easier to quantize."""

from quantkit.graph.model import Model
from quantkit.passes.folding import fold_constants
from quantkit.passes.fusion import fuse_activations, fuse_biases
from quantkit.passes.inlining import inline_composites, unshare_subgraphs
from quantkit.passes.screening import screen_options, screen_weights
from quantkit.passes.substitution import substitute_ops
from quantkit.passes.trained import pair_casts


def lower(source: Model, integers: bool = True) -> Model:
    """A copy in the form that the op table describes. What `simplify` does further changes no value, even by a bit.

    `integers` says that some activations will be quantized.
    """
    model = source.copy()
    inline_composites(model)
    unshare_subgraphs(model)  # Each call site then has ranges of its own.
    for subgraph in model.subgraphs:
        screen_options(subgraph)
        fold_constants(subgraph, integers)  # Early, since the other passes look for constants.
        if integers:
            pair_casts(subgraph)
        substitute_ops(subgraph, integers)
        screen_weights(subgraph)
        fuse_biases(subgraph)
    return model


def simplify(source: Model, integers: bool = True) -> Model:
    """Lower, then remove the activations that would be rounded for nothing."""
    model = lower(source, integers)
    for subgraph in model.subgraphs:
        fuse_activations(subgraph)
    return model
