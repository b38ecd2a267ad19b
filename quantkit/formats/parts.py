"""Joins the models of a bundle that feed each other into one, and splits that again.

A bundle may keep a decoder's table of tokens in an embedder, its masks and cache updates in an auxiliary model, or an
encoder beside it. What passes between them must be rotated and scaled alike, so they are signatures of one model.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from quantkit.errors import writing_scratch
from quantkit.formats.exporter import model_bytes, write_model
from quantkit.formats.importer import import_model
from quantkit.formats.source import Source, open_source
from quantkit.graph.model import AUXILIARY, EMBEDDER, PER_LAYER_EMBEDDER, Model, reachable


def part_named(name: str) -> str | None:
    """Which part a bundle's model of this name is, if any."""
    part = name.lower().removeprefix("tf_lite_")
    return part if part in (EMBEDDER, PER_LAYER_EMBEDDER, AUXILIARY) else None


def side_by_side(main: Model, parts: Mapping[str, Model]) -> Model:
    """Each part's signatures get its name before theirs."""
    subgraphs = [subgraph for model in (main, *parts.values()) for subgraph in model.subgraphs]
    own = (replace(one, name=f"{part}/{one.name}", part=part) for part in parts for one in parts[part].signatures)
    return replace(main, subgraphs=subgraphs, signatures=[*main.signatures, *own])


def joined(decoder: Source, parts: Mapping[str, Source], path: Path) -> Source:
    """Written to that path. The decoder's subgraphs come first, and so its ops keep their addresses."""
    model = side_by_side(import_model(decoder), {part: import_model(source) for part, source in parts.items()})
    with writing_scratch(), path.open("wb") as file:
        write_model(model, file)
    written = open_source(path)
    return replace(decoder, content=written.content, path=written.path, parts={"": decoder, **parts})


def split(model: Model) -> dict[str, Model]:
    """By part, with the decoder first and under the empty name. A model of one part is returned as it is."""
    parts = dict.fromkeys(signature.part for signature in model.signatures if signature.part)
    if not parts:
        return {"": model}
    others = {part: _part_of(model, part) for part in parts}
    taken = {subgraph for other in others.values() for subgraph in other.subgraphs}
    subgraphs = [subgraph for subgraph in model.subgraphs if subgraph not in taken]
    signatures = [signature for signature in model.signatures if not signature.part]
    return {"": replace(model, subgraphs=subgraphs, signatures=signatures), **others}


def _part_of(model: Model, part: str) -> Model:
    own = [signature for signature in model.signatures if signature.part == part]
    signatures = [replace(signature, name=signature.name.removeprefix(f"{part}/"), part="") for signature in own]
    return Model(reachable([signature.subgraph for signature in own]), signatures)


def size_of(model: Model) -> int:
    """The bytes of its files."""
    return sum(len(model_bytes(part)) for part in split(model).values())
