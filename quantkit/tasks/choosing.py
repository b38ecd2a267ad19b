"""Chooses the task of a model. This is the one place that asks what kind of model it is."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantkit.algorithms.decoders import shares_caches
from quantkit.data.documents import listed_text, read_documents
from quantkit.errors import QuantkitError, listed
from quantkit.formats.programs import export_program, source_program
from quantkit.formats.source import Source
from quantkit.graph.interface import check_links
from quantkit.graph.model import Model
from quantkit.graph.stand_ins import lacks_stand_in, needs_stand_ins
from quantkit.language.corpus import SHORTEST_WINDOW
from quantkit.language.decoder import Decoder, buffers_of, find_decoder, lacks_parts
from quantkit.language.halves import computes_in_halves, widened
from quantkit.language.vectorize import NotVectorizable
from quantkit.language.window import window_of
from quantkit.plan.advice import Adviser
from quantkit.plan.requests import io_type, main_precision, needs_ranges
from quantkit.preparation import load_model
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.tasks.decoder_text import writes_own_text
from quantkit.tasks.decoding import Decoding
from quantkit.tasks.direct import Direct
from quantkit.tasks.task import Task

_log = logging.getLogger(__name__)

_WIDENED = "The model was exported to compute in float16. It was quantized, and is measured, as one in float32."


def choose_task(
    source: Source, data: Any, recipe: Recipe, runner: Runner, *, fits: bool = True, has_statistics: bool = False
) -> Task:
    """`fits` is false if the model is only to be compared with another, whatever the recipe's scheme.

    The task's recipe is the one to go on with.
    """
    model = load_model(source, runner)
    check_links(model, recipe.feedback)
    data = listed_text(data) if source.tokenizer else data
    decoder = find_decoder(model, source.language)
    # Samples that spell out every input of a decoder, caches included, are used as for any model. So are statistics.
    if decoder and (read_documents(data) is not None or (data is None and fits and not has_statistics)):
        return _decoder_task(source, model, decoder, data, recipe, runner, fits)
    if lacks_parts(model) and read_documents(data) is not None:
        raise QuantkitError(
            f"{source.title} takes embeddings, so it reads text only together with its embedder. Give its whole "
            "bundle, and leave out --member."
        )
    if recipe.cache:
        cause = "takes its scales from text, not from other samples" if decoder else "is for a language model's decoder"
        raise QuantkitError(f"--cache {cause}. Leave it out for {source.title}.")
    return Direct(source, *_linked(source, model, recipe.feedback, runner), recipe, runner, fits, data)


def _linked(source: Source, model: Model, links: Mapping[str, str], runner: Runner) -> tuple[Model, Program]:
    """Every copy of the model then knows which of its ports share a buffer."""
    model = replace(model, links=links)
    return model, source_program(source, model, runner)


def _decoder_task(
    source: Source, model: Model, decoder: Decoder, data: Any, asked: Recipe, runner: Runner, fits: bool
) -> Task:
    recipe = _recipe_for_decoder(source, decoder, asked) if fits else asked
    notes = [f"A language model gets --scheme {recipe.scheme} on {recipe.target}."] * (recipe.scheme != asked.scheme)
    model = replace(model, buffers=buffers_of(model, decoder, source.language))
    if computes_in_halves(model):
        is_static = fits and main_precision(recipe) in INTEGER_SCHEMES
        model = widened(model, ("cache", "state", "passed") if is_static else ["cache"] * bool(recipe.cache))
        decoder = find_decoder(model, source.language) or decoder
        notes.append(_WIDENED)
    is_changed = _WIDENED in notes or needs_stand_ins(model)
    program = export_program(model, runner, source.title) if is_changed else source_program(source, model, runner)

    documents = read_documents(data)
    if recipe.samples is not None and recipe.samples < 0:
        raise QuantkitError(f"samples must be a count, or 0 for all, not {recipe.samples}.")
    if documents is None and not writes_own_text(recipe):
        rotates = recipe.weight_bits == 8 and recipe.effort != "fast" and recipe.scheme != "float16"
        obstacle = _why_not_run(model, decoder, runner) if rotates else ""
        if obstacle or not rotates:
            notes += [f"The model was not rotated, since {obstacle}."] * rotates
            return Direct(source, model, program, recipe, runner, fits, None, notes=tuple(notes))
    if decoder.shortest_cache < SHORTEST_WINDOW:
        raise QuantkitError(
            f"{source.title} cannot be run on text, since {_too_short(decoder)}. Export it with a length of some "
            "hundred tokens. As it is, it can be quantized with no samples at the default effort."
        )
    _log.info("%s is a decoder with %d tokens of context.", source.title, decoder.context)
    return Decoding(source, model, program, recipe, runner, fits, decoder, documents, notes=tuple(notes))


def _too_short(decoder: Decoder) -> str:
    return f"its caches hold only {decoder.shortest_cache} token(s), and it takes {SHORTEST_WINDOW}"


def _why_not_run(model: Model, decoder: Decoder, runner: Runner) -> str:
    """A rotation is kept only if a run shows that it is right and that it helps."""
    if decoder.shortest_cache < SHORTEST_WINDOW:
        return _too_short(decoder)
    if custom := [op.type for op in model.ops() if lacks_stand_in(op)]:
        return f"LiteRT lacks its custom op {listed(dict.fromkeys(custom))}"
    try:
        window_of(model, decoder, SHORTEST_WINDOW, runner)
    except NotVectorizable as reason:
        return str(reason)
    return ""


def _recipe_for_decoder(source: Source, decoder: Decoder, recipe: Recipe) -> Recipe:
    if recipe.scheme == "int8":
        if not (scheme := target_of(recipe).decoder_scheme):
            raise _int8_refusal(source, recipe)
        recipe = replace(recipe, scheme=scheme)
    if recipe.io not in (None, "float"):
        raise QuantkitError(
            f"The runtime of a language model settles the types of its inputs and outputs. Leave out --io {recipe.io}; "
            "--cache sets the type of the caches."
        )
    if recipe.cache and not decoder.caches:
        raise QuantkitError(f"{source.title} has no cache of keys and values. Leave out --cache.")
    if needs_ranges(recipe) and shares_caches(source.language):
        raise QuantkitError(
            f"A drafter in the bundle reads the caches of {source.title}, so they must stay float."
            + Adviser(recipe).advice({"scheme": "dynamic", "cache": None})
        )
    return recipe if io_type(recipe) == "float" else replace(recipe, io="float")


def _int8_refusal(source: Source, recipe: Recipe) -> QuantkitError:
    dynamic = {"scheme": "dynamic", "integer_only": False, "io": None, "input_range": None}
    adviser = Adviser(recipe)
    # Micro has no dynamic kernels, so there the target must change too.
    advice = adviser.advice(dynamic, {"scheme": "int16"}) if target_of(recipe).runtime != "micro" else ""
    return QuantkitError(
        f"{source.title} is a language model's decoder. A few of its activations are hundreds of times larger than the "
        "rest, so fixed scales of 8 bits would ruin it." + (advice or adviser.advice(dynamic | {"target": "litert"}))
    )
