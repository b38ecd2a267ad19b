"""The float model as a recipe needs it, before any statistics or plan."""

from functools import partial

from quantkit.formats.importer import import_model
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.graph.model import Model, Op
from quantkit.ops.table import COMPOSITES
from quantkit.passes import run_passes
from quantkit.passes.composites import can_stay
from quantkit.passes.inlining import composite_name
from quantkit.passes.settings import PassSettings
from quantkit.passes.shapes import correct_shapes
from quantkit.plan.requests import (
    forbids_float,
    insists_on_integers,
    is_as_asked,
    main_precision,
    quantizes_activations,
)
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of

_RMS_NORM = "odml.rms_norm"


def load_model(source: Source, runner: Runner) -> Model:
    """The model as the file holds it, with the shapes that the runtime computes."""
    model = import_model(source)
    program = source_program(source, model, runner)
    correct_shapes(model, program, runner)
    if source.path is None:  # The model came as bytes, so the file is a scratch copy.
        runner.discard(program)
    return model


def prepare(original: Model, recipe: Recipe, runner: Runner | None = None, *, as_spelled: bool = False) -> Model:
    """A simplified copy in the forms that the recipe's target runs well. It computes the same function.

    The runner folds the arithmetic on constants. With `as_spelled`, every activation of the file stays.
    Composites stay whole if no activation is quantized, or if the target computes them between integer ports.
    Otherwise they are inlined, and those that stay float are put back at the end.
    """
    integers = quantizes_activations(recipe)
    target = target_of(recipe)
    # In int16 pieces, a decoder's norm could not hold the squares of both its huge tokens and its ordinary ones.
    whole = {*target.integer_composites, *[_RMS_NORM] * bool(original.buffers and insists_on_integers(recipe))}
    integer_caches = {port.key for buffer, port in original.buffer_ports() if buffer.kind == "cache" and recipe.cache}

    def keep(composite: Op) -> bool:
        if not runs_composites(recipe) or not can_stay(composite):
            return False
        if integers:
            return composite_name(composite) in whole
        return all(tensor.key not in integer_caches for tensor in composite.outputs)

    precision = main_precision(recipe)
    settings = PassSettings(
        integers=integers,
        canonical=not as_spelled,
        keep_composite=keep,
        keeps_weights=partial(is_as_asked, recipe),
        allows_replacing=target.allows_replacing,
        runs_natively=lambda kind: precision not in INTEGER_SCHEMES or target.runs_natively(kind, precision),
        forbids_float=forbids_float(recipe),
        prefers_tables=precision == "int8" and target.prefers_tables,
        target_rules=target.rules_before_planning(precision),
        runner=runner,
    )
    return run_passes(original, settings)


def runs_composites(recipe: Recipe) -> bool:
    """Whether the target's runtime has that op."""
    return target_of(recipe).runtime in COMPOSITES.runtimes
