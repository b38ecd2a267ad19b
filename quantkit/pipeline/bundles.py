"""Applies a verb to the models in a bundle, and puts the quantized ones back. A plain model is a bundle of one."""

import logging
import mmap
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from quantkit.errors import InternalError, Kind, Notice, QuantkitError, listed, writing_scratch
from quantkit.formats.source import Source
from quantkit.plan.requests import io_type
from quantkit.recipe import Recipe
from quantkit.results.comparison import Comparison
from quantkit.results.model import Inspection, QuantizedModel
from quantkit.results.sweep import Sweep
from quantkit.results.tuning import TunedModel
from quantkit.spelling import spelled
from quantkit.tasks.sources import Assignment, Models, assign

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
Packing = Callable[[QuantizedModel], QuantizedModel]
"""Puts a result back into its bundle."""
# A model of another size moves what follows it to another aligned place, which may add this much.
_MAX_PADDING = 16 << 10
_AS_IT_IS = "was left as it is"


def with_fixed_ports(models: Models, recipe: Recipe) -> Recipe:
    """A bundle's runtime feeds its models itself, and takes only the inputs and outputs that they came with."""
    if models.bundle is None:
        return recipe
    changing = [f"--io {recipe.io}"] if recipe.io not in (None, "float") else []
    changing += ["--split-outputs"] if recipe.split_outputs else []
    changing += ["--cut-at"] if recipe.cut_at else []
    if changing:
        raise QuantkitError(
            f"The runtime of {models.bundle.title} takes only the inputs and outputs that its models have now. Leave "
            f"out {' and '.join(changing)}: those then stay float, and all between them is quantized as before."
        )
    return recipe if io_type(recipe) == "float" else replace(recipe, io="float")


def quantize_each(
    models: Models, data: Any, recipe: Recipe, quantize: Callable[[Source, Any], QuantizedModel]
) -> QuantizedModel:
    """A model of a bundle that cannot be quantized stays as it is, with a warning that says why."""
    if models.bundle is None:
        return quantize(models.source(""), data)
    if recipe.max_size is None:
        results, notes = _each(assign(models, data), lambda name, own: quantize(models.source(name), own), _AS_IT_IS)
        return bundled(models, results, notes)
    # One model is fitted to the budget. It comes last, when the size of the others is known.
    source = _with_room(models, None, "--max-size")
    main, *others = assign(models, data)
    saved = 0

    def quantize_member(name: str, own: Any) -> QuantizedModel:
        nonlocal saved
        if name == main.name:
            return quantize(replace(source, beside_bytes=source.beside_bytes - saved), own)
        result = quantize(models.source(name), own)
        saved += result.float_bytes - result.size_bytes - _MAX_PADDING
        return replace(result, budgets=None)

    results, notes = _each([*others, main._replace(is_required=True)], quantize_member, _AS_IT_IS)
    return bundled(models, {main.name: results[main.name]} | results, notes)


def bundled(models: Models, results: Mapping[str, QuantizedModel], notes: Sequence[Notice] = ()) -> QuantizedModel:
    """The first result, with the whole bundle as its content."""
    first = next(iter(results.values()))
    if models.bundle is None:
        return first
    if models.parts:
        files = {models.parts.get(part, models.names[0]): file for part, file in first.members.items()}
        results = files | {name: result for name, result in results.items() if name not in files}
        first = results[models.names[0]]
    with writing_scratch(), tempfile.TemporaryFile() as file:
        models.bundle.write({name: result._content for name, result in results.items()}, file)
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    several = len(models.bundle.models) > 1
    warnings = _by_name(results) if several else first.warnings
    return replace(
        first,
        size_bytes=len(content),
        float_bytes=models.size_bytes,
        warnings=(*warnings, *notes),
        damaged=any(result.damaged for result in results.values()),
        members=dict(results) if several else {},
        _content=content,
    )


def tune_only(models: Models, recipe: Recipe, tune: Callable[[Source], TunedModel]) -> TunedModel:
    source = _with_room(models, recipe.max_size, "tune")
    result = tune(source)
    if models.bundle is None:
        return result
    rest = f" That counts {source.beside_bytes} bytes for the rest of the bundle, and its padding."
    summary = result.summary + (rest if recipe.max_size else "")
    return replace(result, model=bundled(models, {models.names[0]: result.model}), summary=summary)


def sweep_only(models: Models, recipe: Recipe, sweep: Callable[[Source, Packing], Sweep]) -> Sweep:
    source = _with_room(models, recipe.max_size, "the sweep")
    result = sweep(source, lambda made: bundled(models, {models.names[0]: made}))
    if others := models.names[1:]:
        note = f"The bundle's other models are left as they are, which `quantkit quantize` would not: {listed(others)}."
        return replace(result, notes=(*result.notes, spelled(note)))
    return result


def _with_room(models: Models, max_size: int | None, purpose: str) -> Source:
    """The one model to work on. A budget of size is for the whole file, so it gets what the rest of a bundle leaves."""
    source = models.only(purpose)
    if models.bundle is None:
        return source
    others = models.size_bytes - source.size_bytes + _MAX_PADDING * (1 + len(models.parts))
    if max_size is not None and max_size <= others:
        raise QuantkitError(f"The rest of {models.bundle.title} alone takes {others} bytes. Allow a larger size.")
    return replace(source, beside_bytes=others)


def compare_each(
    floats: Models, others: Models, data: Any, compare: Callable[[Source, Source, Any], Comparison]
) -> Comparison:
    """Models of two bundles are paired by name. A plain model is paired with a bundle's only one."""

    def with_tokenizer(source: Source, other: Source, own: Any) -> Comparison:
        language = source.language if floats.bundle else other.language
        return compare(replace(source, tokenizer=source.tokenizer or other.tokenizer, language=language), other, own)

    if not (floats.bundle and others.bundle) or len(floats.bundle.models) == len(others.bundle.models) == 1:
        return with_tokenizer(floats.only("compare"), others.only("compare"), data)
    if missing := [name for name in floats.names if name not in others.names]:
        raise QuantkitError(f"{others.bundle.title} has no model {missing[0]}. Check the two paths.")

    def compare_pair(name: str, own: Any) -> Comparison:
        if own is None:
            raise QuantkitError("There are no samples for it.")
        return with_tokenizer(floats.source(name), others.source(name), own)

    results, notes = _each(assign(floats, data), compare_pair, "was NOT COMPARED")
    warnings = _by_name(results)
    missed = tuple(f"{name}: {text}" for name, result in results.items() for text in result.missed)
    return replace(next(iter(results.values())), warnings=(*warnings, *notes), missed=missed, members=results)


def inspect_each(models: Models, inspect: Callable[[Source], Inspection]) -> Inspection:
    results = {name: inspect(models.source(name)) for name in models.names}
    first = results[models.names[0]]
    if models.bundle is None:
        return first
    return replace(first, size_bytes=models.size_bytes, members=results if len(models.bundle.models) > 1 else {})


def _by_name(results: Mapping[str, QuantizedModel | Comparison]) -> tuple[Notice, ...]:
    return tuple(Notice(text.kind, f"{name}: {text}") for name, result in results.items() for text in result.warnings)


def _each(
    assignments: Sequence[Assignment], verb: Callable[[str, Any], _Result], outcome: str
) -> tuple[dict[str, _Result], list[Notice]]:
    """The results by name, and a note for each model that the verb refused. That is an error if no model is left."""
    results: dict[str, _Result] = {}
    notes = []
    for name, own, is_required in assignments:
        _log.info("Working on %s.", name)
        try:
            results[name] = verb(name, own)
        except QuantkitError as error:
            if is_required or isinstance(error, InternalError):
                raise
            notes.append(Notice(Kind.LEFT_OUT, f"{name} {outcome}: {error}"))
    if not results:
        raise QuantkitError(*(line for note in notes for line in note.splitlines()))
    return results, notes
