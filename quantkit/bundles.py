"""Applies a verb to the models in a bundle, and puts the quantized ones back. A plain model is a bundle of one."""

import logging
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from quantkit.data.documents import listed_text
from quantkit.data.options import Arguments, Samples
from quantkit.data.tokenizer import read_tokenizer
from quantkit.errors import InternalError, QuantkitError, listed
from quantkit.files import PathLike
from quantkit.formats.bundle import Bundle, open_bundle
from quantkit.formats.opening import open_model
from quantkit.formats.source import ModelLike, Source, TokenizerFile, open_source
from quantkit.plan.requests import io_type
from quantkit.recipe import Recipe
from quantkit.results.comparison import Comparison
from quantkit.results.model import Inspection, QuantizedModel
from quantkit.results.tuning import TunedModel

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
# How both formats' names for a language model end.
_DECODER = "prefill_decode"
# A model of another size moves what follows it to another aligned place, which may add this much.
_MAX_PADDING = 16 << 10


@dataclass
class Models:
    """The models that a verb is to work on."""

    names: list[str]
    """The language model, if there is one, comes first. A plain model has the empty name."""
    open: Callable[[str], Source]
    bundle: Bundle | None = None
    size_bytes: int = 0
    """Of the bundle."""
    _sources: dict[str, Source] = field(default_factory=dict)

    def source(self, name: str) -> Source:
        if name not in self._sources:
            self._sources[name] = self.open(name)
        return self._sources[name]

    @property
    def has_decoder(self) -> bool:
        return _is_decoder(self.names[0])

    def check_one(self, purpose: str) -> None:
        """For what takes no more than one model, such as a report."""
        if self.bundle and len(self.names) > 1:
            raise QuantkitError(
                f"{self.bundle.title} holds several models: {listed(self.names)}. "
                f"Choose one for {purpose} with --member."
            )

    def only(self, purpose: str) -> Source:
        """The language model, or else the one model that there must be."""
        if not self.has_decoder:
            self.check_one(purpose)
        return self.source(self.names[0])


def _is_decoder(name: str) -> bool:
    return name.lower().endswith(_DECODER)


@contextmanager
def open_models(
    model: ModelLike, member: str | Sequence[str] | None = None, tokenizer: PathLike | None = None
) -> Iterator[Models]:
    """`member` chooses among a bundle's models. `tokenizer` takes the place of the bundle's."""
    wanted = [member] if isinstance(member, str) else list(member or ())
    given = None if tokenizer is None else read_tokenizer(tokenizer)
    with ExitStack() as stack:
        opened = stack.enter_context(open_bundle(model))
        if opened is None:
            source = replace(open_model(model), tokenizer=given)
            if wanted:
                raise QuantkitError(f"{source.title} is one model, not a bundle. Leave out --member.")
            yield Models([""], lambda _: source)
            return
        bundle, size = opened
        if unknown := [name for name in wanted if name not in bundle.models]:
            raise QuantkitError(f"{bundle.title} has no model {unknown[0]}. Its models are {listed(bundle.models)}.")
        names = [name for name in bundle.models if name in wanted or not wanted]
        names.sort(key=lambda name: not _is_decoder(name))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="quantkit-", ignore_cleanup_errors=True))
        yield Models(names, lambda name: _extracted(bundle, name, Path(folder), given), bundle, size)


def _extracted(bundle: Bundle, name: str, folder: Path, tokenizer: TokenizerFile | None) -> Source:
    """The runtime's Python API maps only whole files, so the model is copied to one."""
    path = folder / f"{bundle.models.index(name)}.tflite"
    title = f"{name} in {bundle.title}"
    with _scratch_space(), path.open("wb") as file:
        bundle.extract(name, file)
    try:
        source = open_source(path)
    except QuantkitError as error:
        raise QuantkitError(f"{title} is not a TFLite model. Copy or download the bundle again.") from error
    if tokenizer is None and (_is_decoder(name) or len(bundle.models) == 1):
        tokenizer = bundle.tokenizer()
    return replace(source, title=title, tokenizer=tokenizer)


@contextmanager
def _scratch_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantkitError(
            f"Cannot write scratch files: {error.strerror}. Free some space, or set TMPDIR elsewhere."
        ) from error


def with_fixed_ports(models: Models, recipe: Recipe) -> Recipe:
    """A bundle's runtime feeds its models itself, and takes only the inputs and outputs that they came with."""
    if models.bundle is None:
        return recipe
    changing = [f"--io {recipe.io}"] if recipe.io not in (None, "float") else []
    changing += ["--split-outputs"] if recipe.split_outputs else []
    if changing:
        raise QuantkitError(
            f"The runtime of {models.bundle.title} takes only the inputs and outputs that its models have now. Leave "
            f"out {' and '.join(changing)}: those then stay float, and all between them is quantized as before."
        )
    return recipe if io_type(recipe) == "float" else replace(recipe, io="float")


def quantize_each(models: Models, data: Any, quantize: Callable[[Source, Any], QuantizedModel]) -> QuantizedModel:
    """A model of a bundle that cannot be quantized stays as it is, with a warning that says why."""

    def quantize_one(name: str, own: Any) -> QuantizedModel:
        source = models.source(name)
        return quantize(source, listed_text(own) if source.tokenizer else own)

    if models.bundle is None:
        return quantize_one("", data)
    results, notes = _each(models, data, quantize_one, "was left as it is")
    return bundled(models, results, notes)


def bundled(models: Models, results: Mapping[str, QuantizedModel], notes: Sequence[str] = ()) -> QuantizedModel:
    """The first result, with the whole bundle as its content."""
    first = next(iter(results.values()))
    if models.bundle is None:
        return first
    with _scratch_space(), tempfile.TemporaryFile() as file:
        models.bundle.write({name: result._content for name, result in results.items()}, file)
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    several = len(models.bundle.models) > 1
    warnings = _by_name({name: result.warnings for name, result in results.items()}, several)
    return replace(
        first,
        size_bytes=len(content),
        float_bytes=models.size_bytes,
        warnings=(*warnings, *notes),
        members=dict(results) if several else {},
        _content=content,
    )


def tune_only(models: Models, max_size: int | None, tune: Callable[[Source, int | None], TunedModel]) -> TunedModel:
    """`max_size` is for the whole file, so the search gets what the rest of a bundle leaves of it."""
    source = models.only("tune")
    if models.bundle is None:
        return tune(source, max_size)
    others = models.size_bytes - len(source.content) + _MAX_PADDING
    if max_size is not None and max_size <= others:
        raise QuantkitError(f"The rest of {models.bundle.title} alone takes {others} bytes. Allow a larger size.")
    result = tune(source, max_size and max_size - others)
    summary = result.summary + (
        f" The rest of the bundle takes up to {others} bytes of the budget." if max_size else ""
    )
    return replace(result, model=bundled(models, {models.names[0]: result.model}), summary=summary)


def compare_each(
    floats: Models, others: Models, data: Any, compare: Callable[[Source, Source, Any], Comparison]
) -> Comparison:
    """Models of two bundles are paired by name. A plain model is paired with a bundle's only one."""

    def with_tokenizer(source: Source, other: Source, own: Any) -> Comparison:
        source = replace(source, tokenizer=source.tokenizer or other.tokenizer)
        return compare(source, other, listed_text(own) if source.tokenizer else own)

    if not (floats.bundle and others.bundle) or len(floats.bundle.models) == len(others.bundle.models) == 1:
        return with_tokenizer(floats.only("compare"), others.only("compare"), data)
    if missing := [name for name in floats.names if name not in others.names]:
        raise QuantkitError(f"{others.bundle.title} has no model {missing[0]}. Check the two paths.")

    def compare_pair(name: str, own: Any) -> Comparison:
        if own is None:
            raise QuantkitError("There are no samples for it.")
        return with_tokenizer(floats.source(name), others.source(name), own)

    results, notes = _each(floats, data, compare_pair, "was NOT COMPARED")
    warnings = _by_name({name: result.warnings for name, result in results.items()})
    missed = _by_name({name: result.missed for name, result in results.items()})
    return replace(next(iter(results.values())), warnings=(*warnings, *notes), missed=missed, members=results)


def inspect_each(models: Models, inspect: Callable[[Source], Inspection]) -> Inspection:
    results = {name: inspect(models.source(name)) for name in models.names}
    first = results[models.names[0]]
    if models.bundle is None:
        return first
    return replace(first, size_bytes=models.size_bytes, members=results if len(models.bundle.models) > 1 else {})


def _by_name(messages: Mapping[str, Sequence[str]], named: bool = True) -> tuple[str, ...]:
    return tuple(f"{name}: {text}" if named else text for name, texts in messages.items() for text in texts)


def _each(
    models: Models, data: Any, verb: Callable[[str, Any], _Result], outcome: str
) -> tuple[dict[str, _Result], list[str]]:
    """The results by name, and a note for each model that the verb refused.

    A refusal is an error if the samples were meant for that very model, or if no model is left.
    """
    own_samples, shared = _samples_by_model(data, models.names)
    if shared is not None and (models.has_decoder or len(models.names) == 1):
        own_samples.setdefault(models.names[0], shared)
        shared = None
    if isinstance(Samples(None).around(shared).source, Iterator):
        raise QuantkitError("An iterator serves only one of a bundle's models. Give a list, or samples by model.")
    results: dict[str, _Result] = {}
    notes = []
    for name in models.names:
        _log.info("Working on %s.", name)
        try:
            results[name] = verb(name, own_samples.get(name, shared))
        except QuantkitError as error:
            if name in own_samples or _is_decoder(name) or len(models.names) == 1 or isinstance(error, InternalError):
                raise
            notes.append(f"{name} {outcome}: {error}")
    if not results:
        raise QuantkitError(*(line for note in notes for line in note.splitlines()))
    return results, notes


def _samples_by_model(data: Any, names: Sequence[str]) -> tuple[dict[str, Any], Any]:
    """The samples that name their model, and those that name none.

    In Python they are a dict by model. On the command line they are written MODEL=PATH or MODEL/INPUT=PATH.
    """
    outer = Samples(None).around(data)
    if isinstance(outer.source, Mapping) and outer.source and set(outer.source) <= set(names):
        return {name: outer.around(part) for name, part in outer.source.items()}, None
    if not isinstance(outer.source, Arguments):
        return {}, data
    texts: dict[str | None, list[str]] = {}
    for text in outer.source.texts:
        owners = [name for name in names if text.startswith((f"{name}=", f"{name}/")) and not os.path.exists(text)]
        if owners:
            texts.setdefault(owners[0], []).append(text[len(owners[0]) + 1 :])
        else:
            texts.setdefault(None, []).append(text)
    found = {name: outer.around(Arguments(tuple(parts))) for name, parts in texts.items()}
    return {name: samples for name, samples in found.items() if name is not None}, found.get(None)
