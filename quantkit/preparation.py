"""The float model as a recipe needs it, before any statistics or plan."""

from collections.abc import Collection

from quantkit.graph.model import Model, Op
from quantkit.passes import run_passes
from quantkit.passes.composites import can_stay
from quantkit.passes.settings import Settings
from quantkit.plan.requests import quantizes_activations
from quantkit.recipe import Recipe
from quantkit.targets.catalog import target_of


def prepare(
    original: Model, recipe: Recipe, *, fuse_activations: bool = True, float_composites: Collection[str] = ()
) -> Model:
    """A simplified copy in the forms that the recipe's target runs well. It computes the same function.

    Composites stay whole if no activation is quantized. Otherwise only those whose keys are in `float_composites` do.
    """
    integers = quantizes_activations(recipe)

    def keep(composite: Op) -> bool:
        return (not integers or composite.key in float_composites) and can_stay(composite)

    model = run_passes(original, Settings(integers=integers, fuses_activations=fuse_activations, keep_composite=keep))
    target_of(recipe).prepare(model, recipe.scheme)
    return model
