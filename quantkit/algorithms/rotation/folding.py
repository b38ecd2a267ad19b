"""Folds a rotation R of the residual stream, and the norms' gains, into the weights around it.

An RMS norm without its gain commutes with any orthogonal R, since R keeps each row's length (QuaRot: Ashkboos et al.,
2024). A few huge channels then become many ordinary ones. With rows of activations x, the stream becomes x R:

    a table, or a constant that is added     T -> T R
    a layer that writes it, y = x W'         W -> R' W
    a layer that reads it after a gain g     W -> W diag(g) R, and g -> 1

A head that shares the table must keep sharing it, so it gets T R too. A small layer before it then applies the last
norm's gain, as R' diag(g) R.
"""

import mmap
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from quantkit.algorithms.rotation.ends import add_end_layers, small_layer, stream_start
from quantkit.algorithms.rotation.stream import NotRotatable, StreamConstants, stream_constants
from quantkit.analysis.sharing import originals
from quantkit.graph.model import EMBEDDER, Model, Op, Signature, Subgraph, Tensor
from quantkit.graph.pages import release_pages
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.kernels import Array
from quantkit.kernels.hadamard import keeping_means, random_rotation
from quantkit.language.chaining import EMBEDDINGS, inputs_of
from quantkit.ops.table import ROW_LOOKUPS

# A table is rotated this many rows at a time, so that it is never in memory whole.
_CHUNK_ROWS = 4096


class Rotated(NamedTuple):
    model: Model
    added: list[str]
    """The keys of the layers that were put before tied heads, and at the ends of a stream."""
    turned: set[str]
    """The keys of the weights that read the rotated stream."""


@dataclass(frozen=True, eq=False)
class _Change:
    gain: Array | None = None
    """If given, the last axis is multiplied by it and rotated."""
    writes: bool = False
    """Whether the first axis is rotated."""

    @property
    def key(self) -> Hashable:
        return None if self.gain is None else self.gain.tobytes(), self.writes


def rotate(source: Model, seed: int, scratch: Path, keeps_embeddings: bool = False) -> Rotated:
    """A copy that computes the same function. Its new weights are mapped from the scratch file. Raises NotRotatable.

    An embedder turns with the decoder, unless other models write embeddings too. One matrix then follows those.
    """
    model = source.copy()
    width = _table_width(model)
    parts = ("",) if keeps_embeddings else ("", EMBEDDER)
    ports = {one.subgraph: _embeddings(one) for one in model.signatures if one.part in parts}
    streams = [stream_constants(subgraph, width, port) for subgraph, port in ports.items()]
    rotation = _rotation_for(streams, width, seed)
    added = _fold(model, streams, rotation, scratch)
    if keeps_embeddings:
        added += [_turn_embeddings(subgraph, port, rotation) for subgraph, port in ports.items() if port]
    return _rotated(model, streams, added)


def rotate_signatures(source: Model, names: Collection[str], seed: int, scratch: Path) -> Rotated:
    """The same for the streams of some signatures, which may start and end anywhere."""
    model = source.copy()
    starts = {one.subgraph: stream_start(one.subgraph) for one in model.signatures if one.name in names}
    width, *others = {start.shape[-1] for start in starts.values()}
    if others:
        raise NotRotatable("its signatures share weights, but their streams differ in width")
    ends = [key for subgraph, start in starts.items() for key in add_end_layers(subgraph, start)]
    streams = [stream_constants(subgraph, width, start=start) for subgraph, start in starts.items()]
    return _rotated(model, streams, ends + _fold(model, streams, _rotation_for(streams, width, seed), scratch))


def _rotation_for(streams: list[StreamConstants], width: int, seed: int) -> Array:
    rotation = random_rotation(width, np.random.default_rng(seed))
    if any(stream.takes_means for stream in streams):
        rotation = keeping_means(rotation)
    return rotation.astype(np.float32)


def _fold(model: Model, streams: list[StreamConstants], rotation: Array, scratch: Path) -> list[str]:
    """Returns the keys of the layers that it put before tied heads."""
    original = originals(model)
    changes: dict[Tensor, _Change] = {}
    heads: dict[str, Array] = {}
    for stream in streams:
        heads |= _note_changes(stream, original, changes)
    _apply(changes, original, rotation, scratch)
    for stream in streams:
        for gain in stream.gains:
            gain.data = np.ones(gain.shape, np.float32)
    return _add_gain_layers(model, heads, rotation)


def _rotated(model: Model, streams: list[StreamConstants], added: list[str]) -> Rotated:
    turned = {layer.weights.key for stream in streams for layer, _ in stream.readers}
    return Rotated(model, added, turned | {op.input(1).key for op in model.ops() if op.key in added})


def _embeddings(signature: Signature) -> Tensor | None:
    """The port on which the stream goes from the embedder to the decoder."""
    return signature.subgraph.outputs[0] if signature.part == EMBEDDER else inputs_of(signature).get(EMBEDDINGS)


def _turn_embeddings(subgraph: Subgraph, port: Tensor, rotation: Array) -> str:
    turned = port.derive("turned")
    subgraph.substitute({port: turned})
    subgraph.ops.insert(0, small_layer(f"{port.key}/turn", port, np.ascontiguousarray(rotation.T), turned))
    return subgraph.ops[0].key


def _table_width(model: Model) -> int:
    """That of the embeddings, or else of the largest table that is looked up, which is the tokens'."""
    if ports := [port for one in model.signatures if not one.part and (port := _embeddings(one))]:
        return ports[0].shape[-1]
    lookups = (op for op in model.ops() if op.kind in ROW_LOOKUPS)
    tables = [tensor for op in lookups for tensor in op.operands if tensor.data is not None and tensor.is_float]
    if not tables:
        raise NotRotatable("it has no float table of tokens")
    return max(tables, key=lambda table: table.size).shape[-1]


def _note_changes(
    stream: StreamConstants, original: dict[Tensor, Tensor], changes: dict[Tensor, _Change]
) -> dict[str, Array]:
    """Returns the gain that could not be folded into each reader that shares a table, by the reader's key."""

    def note(tensor: Tensor, change: _Change) -> None:
        if changes.setdefault(tensor, change).key != change.key or tensor in stream.gains:
            raise NotRotatable(f"the constant {tensor.name} serves layers that would need it rotated differently")

    for table in stream.tables:
        note(table, _Change(np.ones(table.shape[-1], np.float32)))
    for shift, gain in stream.shifts:
        note(shift, _Change(1 / gain))
    tables = {original.get(table, table) for table in stream.tables}
    writers = {layer.op.key: layer for layer in stream.writers}
    readers = {layer.op.key for layer, _ in stream.readers}
    for key, layer in writers.items():
        if layer.bias:
            note(layer.bias, _Change(writes=True))
        if key not in readers:
            note(layer.weights, _Change(writes=True))
    heads = {}
    for layer, gain in stream.readers:
        if original[layer.weights] in tables:
            heads[layer.op.key] = gain
            gain = np.ones_like(gain)
        note(layer.weights, _Change(gain, layer.op.key in writers))
    return heads


def _apply(changes: dict[Tensor, _Change], original: dict[Tensor, Tensor], rotation: Array, scratch: Path) -> None:
    """Equal constants that change alike, as those of different signatures do, share their memory afterwards."""
    offsets: dict[Hashable, int] = {}
    keys = {tensor: (original.get(tensor, tensor), tensor.shape, change.key) for tensor, change in changes.items()}
    with scratch.open("w+b") as file:
        for tensor, key in keys.items():
            if key not in offsets:
                offsets[key] = file.tell()
                _write_rotated(tensor.values, changes[tensor], rotation, file)
                release_pages(tensor.values)
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for tensor, key in keys.items():
        tensor.data = np.frombuffer(content, np.float32, tensor.size, offsets[key]).reshape(tensor.shape)


def _write_rotated(values: Array, change: _Change, rotation: Array, file: BinaryIO) -> None:
    if change.writes:
        values = rotation.T @ values
    if change.gain is None:
        file.write(np.ascontiguousarray(values).data)
        return
    rows = values.reshape(-1, len(rotation))
    matrix = change.gain[:, None] * rotation
    for start in range(0, len(rows), _CHUNK_ROWS):
        file.write((rows[start : start + _CHUNK_ROWS] @ matrix).data)


def _add_gain_layers(model: Model, heads: Mapping[str, Array], rotation: Array) -> list[str]:
    """Puts a dense layer before each head, and returns the new layers' keys."""
    added = []

    @rule("FULLY_CONNECTED", when=lambda op: op.key in heads)
    def rotated_gain(head: Op, build: Rewrite) -> None:
        key = f"{head.key}/gain"
        data = head.input(0)
        values = rotation.T @ (heads[head.key][:, None] * rotation)
        scaled = data.derive("gain", key=f"{key}/output", name="rotated_gain")
        build.add(small_layer(key, data, values, scaled))
        build.changed(inputs=[scaled, *head.inputs[1:]])
        added.append(key)

    apply_rules(model, [rotated_gain])
    return added
