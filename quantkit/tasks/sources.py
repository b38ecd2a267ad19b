"""The models of a source, which may be a bundle of several, and the samples that each is to work with."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.data.options import Arguments, Samples
from quantkit.data.tokenizer import read_tokenizer
from quantkit.errors import QuantkitError, listed, writing_scratch
from quantkit.files import PathLike
from quantkit.formats.bundle import Bundle, open_bundle
from quantkit.formats.importer import import_model
from quantkit.formats.opening import open_model
from quantkit.formats.parts import joined, part_named
from quantkit.formats.source import ModelLike, Source, TokenizerFile, open_source
from quantkit.tasks.members import linked_members

# How both formats' names for a language model end.
_DECODER = "prefill_decode"


@dataclass
class Models:
    """The models that a verb is to work on."""

    names: list[str]
    """The language model, if there is one, comes first. A plain model has the empty name."""
    open: Callable[[str], Source]
    bundle: Bundle | None = None
    size_bytes: int = 0
    """Of the bundle."""
    parts: dict[str, str] = field(default_factory=dict)
    """By part, the names of the models that are joined to the first, and so are not among `names`."""
    _sources: dict[str, Source] = field(default_factory=dict)

    def source(self, name: str) -> Source:
        if name not in self._sources:
            self._sources[name] = self.open(name)
        return self._sources[name]

    @property
    def has_main(self) -> bool:
        """Whether the first model is the one that samples are for, unless they name another."""
        return len(self.names) == 1 or bool(self.parts) or _is_decoder(self.names[0])

    def check_one(self, purpose: str) -> None:
        """For what takes no more than one model, such as a report."""
        if self.bundle and len(self.names) > 1:
            raise QuantkitError(
                f"{self.bundle.title} holds several models: {listed(self.names)}. "
                f"Choose one for {purpose} with --member."
            )

    def only(self, purpose: str) -> Source:
        """The language model or the joined one, or else the one model that there must be."""
        if not self.has_main:
            self.check_one(purpose)
        return self.source(self.names[0])


def _is_decoder(name: str) -> bool:
    return name.lower().endswith(_DECODER)


@contextmanager
def open_models(
    model: ModelLike,
    member: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    joins: bool = True,
    links: Mapping[str, str] | None = None,
    data: Any = None,
    like: Models | None = None,
) -> Iterator[Models]:
    """`member` chooses among a bundle's models. `tokenizer` takes the place of the bundle's.

    Unless `joins` is false, the parts of a language model count as one model. So do models that feed each other, by
    `links` or by their ports, unless the `data` has samples for any of those by its name. They stay apart too if
    those of the bundle that this one is to be compared with, and so be `like`, are.
    """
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
        files = Models(names, lambda name: _extracted(bundle, name, Path(folder), given), bundle, size)
        path = Path(folder, "joined.tflite")
        stay_apart = like is not None and like.bundle is not None and not like.parts
        if joins and not stay_apart and (linked := _linked(files, links or {}, data)):
            yield _with_members_joined(files, linked, given, path)
        else:
            yield _with_parts_joined(files, path) if joins and _is_decoder(names[0]) else files


def _linked(files: Models, links: Mapping[str, str], data: Any) -> list[str]:
    if len(files.names) < 2:
        return []
    members = {}
    for name in files.names:
        with suppress(QuantkitError):  # A model that cannot be read is reported when its turn comes.
            members[name] = import_model(files.source(name))
    linked = linked_members(members, links, pairs_only=_is_decoder(files.names[0]))
    return linked if _samples_by_model(data, files.names)[0].keys().isdisjoint(linked) else []


def _with_members_joined(files: Models, linked: list[str], tokenizer: TokenizerFile | None, path: Path) -> Models:
    bundle = files.bundle
    assert bundle
    main, *others = linked

    def open_one(name: str) -> Source:
        source = files.source(name)
        if name != main:
            return source
        source = replace(source, tokenizer=tokenizer or bundle.tokenizer(), language=bundle.language())
        return joined(source, {other: files.source(other) for other in others}, path)

    names = [main, *(name for name in files.names if name not in linked)]
    return Models(names, open_one, bundle, files.size_bytes, {other: other for other in others})


def _with_parts_joined(files: Models, path: Path) -> Models:
    assert files.bundle
    decoder, *others = files.names
    named = {part: name for name in others if (part := part_named(name))}
    # The parts are matched by the names of their ports, which only a signature gives.
    parts = {part: name for part, name in named.items() if import_model(files.source(name)).signatures}
    neighbours = tuple(name for name in files.bundle.models if name not in (decoder, *parts.values()))

    def open_one(name: str) -> Source:
        source = files.source(name)
        if name != decoder:
            return source
        source = replace(source, language=replace(source.language, neighbours=neighbours))
        return joined(source, {part: files.source(name) for part, name in parts.items()}, path) if parts else source

    names = [name for name in files.names if name not in parts.values()]
    return Models(names, open_one, files.bundle, files.size_bytes, parts)


def _extracted(bundle: Bundle, name: str, folder: Path, tokenizer: TokenizerFile | None) -> Source:
    """The runtime's Python API maps only whole files, so the model is copied to one."""
    path = folder / f"{bundle.models.index(name)}.tflite"
    title = f"{name} in {bundle.title}"
    with writing_scratch(), path.open("wb") as file:
        bundle.extract(name, file)
    try:
        source = open_source(path)
    except QuantkitError as error:
        raise QuantkitError(f"{title} is not a TFLite model. Copy or download the bundle again.") from error
    if _is_decoder(name) or len(bundle.models) == 1:
        return replace(source, title=title, tokenizer=tokenizer or bundle.tokenizer(), language=bundle.language())
    return replace(source, title=title, tokenizer=tokenizer)


class Assignment(NamedTuple):
    """A model of a source, and the data for its task."""

    name: str
    data: Any
    is_required: bool
    """Whether the source cannot do without it, or the samples were meant for this very model."""


def assign(models: Models, data: Any) -> list[Assignment]:
    """Samples that name no model go to the language model or the joined one, or else to every model."""
    own, shared = _samples_by_model(data, models.names)
    if shared is not None and models.has_main:
        own.setdefault(models.names[0], shared)
        shared = None
    if isinstance(Samples(None).around(shared).source, Iterator):
        raise QuantkitError("An iterator serves only one of a bundle's models. Give a list, or samples by model.")
    return [
        Assignment(name, own.get(name, shared), name in own or (models.has_main and not place))
        for place, name in enumerate(models.names)
    ]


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
