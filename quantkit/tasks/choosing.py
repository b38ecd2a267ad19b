"""Chooses the task of a model. This is the one place that asks what kind of model it is."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantkit.algorithms.decoders import shares_caches
from quantkit.data.addressing import is_for_others, names_no_signature
from quantkit.data.documents import listed_text, read_documents
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.answers.spelled import TRANSCRIPT
from quantkit.evaluation.metrics.transcripts import edit_library
from quantkit.formats.programs import export_program, source_program
from quantkit.formats.source import Source
from quantkit.graph.interface import entries_of
from quantkit.graph.links import check_links, links_by_name
from quantkit.graph.model import Model
from quantkit.graph.stand_ins import lacks_stand_in, needs_stand_ins
from quantkit.language.corpus import SHORTEST_WINDOW
from quantkit.language.decoder import Decoder, buffers_of, find_decoder, lacks_parts
from quantkit.language.encoder_decoder import EncoderDecoder
from quantkit.language.halves import computes_in_halves, widened
from quantkit.language.pairing import NotPaired, find_encoder_decoder
from quantkit.language.vectorize import NotVectorizable
from quantkit.language.window import window_of
from quantkit.plan.advice import Adviser
from quantkit.plan.requests import io_type, main_precision, needs_ranges
from quantkit.preparation import load_model
from quantkit.recipe import INTEGER_SCHEMES, Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import target_of
from quantkit.tasks.alphabets import spells_its_tokens
from quantkit.tasks.decoder_text import writes_own_text
from quantkit.tasks.decoding import Decoding
from quantkit.tasks.direct import Direct
from quantkit.tasks.task import Task
from quantkit.tasks.transcribing import Transcribing, description_of, transcriber_of

_log = logging.getLogger(__name__)

_WIDENED = "The model was exported to compute in float16. It was quantized, and is measured, as one in float32."


def choose_task(
    source: Source,
    data: Any,
    recipe: Recipe,
    runner: Runner,
    *,
    fits: bool = True,
    has_statistics: bool = False,
    transcribed: bool = False,
) -> Task:
    """`fits` is false if the model is only to be compared with another, whatever the recipe's scheme.

    `transcribed` says that a metric of texts was asked for. The task's recipe is the one to go on with.
    """
    model = load_model(source, runner)
    check_links(entries_of(model), recipe.feedback)
    data = listed_text(data) if source.tokenizer else data
    decoder = find_decoder(model, source.language)
    pair = None if decoder else _pair_to_run(source, model, data, recipe)
    if not pair and (recipe.language or recipe.prompt) and data is not None:
        flag = "--language" if recipe.language else "--prompt"
        raise QuantkitError(f"{flag} is for an encoder-decoder with a tokenizer. Leave it out for {source.title}.")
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
    if pair:
        return _paired_task(source, model, pair, data, recipe, runner, fits)
    model, program = _linked(source, model, recipe.feedback, runner)
    if not decoder and spells_its_tokens(source, program, data, transcribed):
        recipe = replace(recipe, task=recipe.task or TRANSCRIPT)
        transcribed = transcribed or Samples(None).around(data).labels is not None
    if transcribed:
        edit_library()  # So that its lack shows before any work.
    return Direct(source, model, program, recipe, runner, fits, data, transcribed=transcribed)


def _pair_to_run(source: Source, model: Model, data: Any, recipe: Recipe) -> EncoderDecoder | None:
    """None unless the samples are an encoder's alone. Those that spell out the decoder's calls are used as they are."""
    if data is None or len(model.signatures) < 2:
        return None
    needs_pair = names_no_signature(data)
    try:
        pair = find_encoder_decoder(model, recipe.feedback)
    except NotPaired as reason:
        if needs_pair:
            raise QuantkitError(f"{source.title} seems to be an encoder-decoder, but {reason}.") from reason
        return None
    if pair and needs_pair and not source.tokenizer:
        raise QuantkitError(f"{source.title} is an encoder-decoder, which needs its tokenizer. Give --tokenizer FILE.")
    return pair if pair and source.tokenizer and not is_for_others(data, pair.entries, pair.encoder) else None


def _paired_task(
    source: Source, model: Model, pair: EncoderDecoder, data: Any, recipe: Recipe, runner: Runner, fits: bool
) -> Task:
    if recipe.cut_at or recipe.split_outputs:
        raise QuantkitError("An encoder-decoder is judged by its logits. Leave out --cut-at and --split-outputs.")
    edit_library()
    readers = frozenset(str(pair.entries[number].signature) for number in (pair.decoder, *pair.others))
    model = replace(model, links=pair.links, decoders=readers)
    program = replace(source_program(source, model, runner), entries=pair.entries)
    transcriber = transcriber_of(source, program, pair, recipe, runner)
    notes = (description_of(transcriber),)
    return Transcribing(source, model, program, recipe, runner, fits, data, transcriber, transcribed=True, notes=notes)


def _linked(source: Source, model: Model, links: Mapping[str, str], runner: Runner) -> tuple[Model, Program]:
    """Every copy of the model then knows which of its ports share a buffer."""
    found = {output: name for output, name in links_by_name(entries_of(model)).items() if name not in links.values()}
    model = replace(model, links=found | dict(links))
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
