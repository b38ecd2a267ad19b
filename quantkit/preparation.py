"""The float model as a recipe needs it, before any statistics or plan."""

from quantkit.graph.model import Model
from quantkit.passes import lower, simplify
from quantkit.plan.requests import quantizes_activations, runs_on_xnnpack
from quantkit.recipe import Recipe
from quantkit.targets.xnnpack import rewrite_for_xnnpack


def prepare(original: Model, recipe: Recipe, *, fuse_activations: bool = True) -> Model:
    """A simplified copy in the forms that the recipe's target runs well. It computes the same function.

    Saved statistics leave activations unfused, so that they hold a range for both sides of each.
    """
    integers = quantizes_activations(recipe)
    model = simplify(original, integers) if fuse_activations else lower(original, integers)
    if runs_on_xnnpack(recipe):
        rewrite_for_xnnpack(model)
    return model
