"""Chooses the task of a model. This is the one place that asks what kind of model it is."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantkit.data.documents import listed_text, read_documents
from quantkit.errors import QuantkitError
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.graph.interface import check_links
from quantkit.graph.model import Model
from quantkit.language.corpus import SHORTEST_WINDOW
from quantkit.language.decoder import Decoder, find_decoder
from quantkit.plan.advice import Adviser
from quantkit.plan.requests import quantizes_activations
from quantkit.preparation import load_model
from quantkit.recipe import Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.tasks.decoding import COMPARED_WINDOWS, FITTED_WINDOWS, OWN_WINDOWS, Decoding
from quantkit.tasks.direct import Direct
from quantkit.tasks.task import Task

_log = logging.getLogger(__name__)


def choose_task(
    source: Source, data: Any, recipe: Recipe, runner: Runner, *, fits: bool = True, has_statistics: bool = False
) -> Task:
    """`fits` is false if the model is only to be compared with another, whatever the recipe's scheme."""
    model = load_model(source, runner)
    check_links(model, recipe.feedback)
    data = listed_text(data) if source.tokenizer else data
    decoder = find_decoder(model)
    documents = read_documents(data) if decoder else None
    static = fits and quantizes_activations(recipe)
    lacks_samples = fits and data is None and (not has_statistics if static else recipe.effort == "best")
    # Samples that spell out every input of a decoder, caches included, are used as for any model.
    if decoder is None or (documents is None and not lacks_samples):
        return Direct(source, *_linked(source, model, recipe.feedback, runner), recipe, runner, fits, data)
    if static:
        raise _static_refusal(source, recipe)
    _check_context(source, decoder)
    if recipe.samples is not None and recipe.samples < 0:
        raise QuantkitError(f"samples must be a count, or 0 for all, not {recipe.samples}.")
    if documents is None:
        count = recipe.samples or OWN_WINDOWS
    else:
        usual = FITTED_WINDOWS[recipe.effort] if fits else COMPARED_WINDOWS
        count = usual if recipe.samples is None else recipe.samples
    _log.info("%s is a decoder with %d tokens of context.", source.title, decoder.context)
    linked = _linked(source, model, decoder.links, runner)
    return Decoding(source, *linked, recipe, runner, fits, decoder, documents, count)


def _linked(source: Source, model: Model, links: Mapping[str, str], runner: Runner) -> tuple[Model, Program]:
    """Every copy of the model then knows which of its ports share a buffer."""
    model = replace(model, links=links)
    return model, source_program(source, model, runner)


def _check_context(source: Source, decoder: Decoder) -> None:
    if decoder.has_dynamic_context:
        fault = "its caches have a dynamic length"
    elif decoder.context < SHORTEST_WINDOW:
        fault = f"its caches hold only {decoder.context} token(s), and it takes {SHORTEST_WINDOW}"
    else:
        return
    raise QuantkitError(
        f"{source.title} cannot be run on text, since {fault}. Export it with a fixed length of some hundred tokens. "
        "As it is, it can be quantized with no samples at the default effort."
    )


def _static_refusal(source: Source, recipe: Recipe) -> QuantkitError:
    dynamic = {"scheme": "dynamic", "integer_only": False, "io": None, "input_range": None}
    adviser = Adviser(recipe)
    # Micro has no dynamic kernels, so there the target must change too.
    advice = adviser.advice(dynamic) if target_of(recipe).runtime != "micro" else ""
    return QuantkitError(
        f"{source.title} is a language model's decoder, and quantkit cannot calibrate fixed scales for its activations "
        "on text. Dynamic layers scale each token's activations as they run, and need no calibration."
        + (advice or adviser.advice(dynamic | {"target": "litert"}))
    )
