"""A file does not say whether it was rotated, but the same seed gives the same rotation."""

from collections.abc import Callable

from quantkit.algorithms.rotation.reweighting import Turned
from quantkit.diagnosis.likeness import has_weights_of
from quantkit.errors import Kind, Notice
from quantkit.graph.model import Model
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from quantkit.tasks.task import Task

_OTHER_BASIS = (
    "Most weights are neither the float model's nor a rotation of them with this seed, so the figures of the layers "
    "mean nothing. If the model was quantized with --seed, give the same one."
)


def rotated_like(
    task: Task, graph: Model, recipe: Recipe, rotated: Callable[[Model, Recipe], Turned]
) -> tuple[Model, tuple[Notice, ...]]:
    """The float model in the basis of the quantized `graph`, and any doubt of that."""
    if has_weights_of(graph, task.model):
        return task.model, ()
    model = rotated(prepare(task.model, recipe, task.runner), recipe).model
    return (model, ()) if has_weights_of(graph, model) else (task.model, (Notice(Kind.REPORT, _OTHER_BASIS),))
