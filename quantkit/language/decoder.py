"""Recognizes a decoder by its signatures, and turns tokens into the calls that its runtime would make.

A decoder has one signature that takes a single token and gives the next token's logits, and usually others that take
many tokens at once to prefill. Each takes the tokens, their positions and perhaps attention masks, and takes and
gives back the caches under the same names. The names of the signatures do not matter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.runtime.program import Call, Entry, Port


@dataclass(frozen=True)
class Reader:
    """A signature that reads tokens. Its inputs other than the tokens and their positions are masks."""

    entry: int
    length: int
    """How many tokens one call takes."""
    tokens: int
    """Where they are among the entry's inputs."""
    positions: int


@dataclass(frozen=True)
class Decoder:
    entries: tuple[Entry, ...]
    """The model's entry points, with the caches left to the worker."""
    decode: Reader
    prefills: tuple[Reader, ...]
    """From the shortest to the longest."""
    logits: int
    """Where they are among the outputs of `decode`."""
    context: int
    """How many tokens the caches hold."""

    @property
    def vocabulary(self) -> int:
        return self.entries[self.decode.entry].outputs[self.logits].shape[-1]

    @property
    def links(self) -> dict[str, str]:
        """Each cache is an output and an input of one name."""
        return {port.name: port.name for port in self.entries[self.decode.entry].caches}

    @property
    def has_dynamic_context(self) -> bool:
        """Whether the application chooses the caches' length. The file then stores a placeholder."""
        return any(-1 in port.shape_signature[1:] for port in self.entries[self.decode.entry].caches)

    def prefill(self, tokens: Array) -> list[Call]:
        """The calls that put these tokens in the caches."""
        calls = []
        done = 0
        while done < len(tokens):
            fitting = [reader for reader in (self.decode, *self.prefills) if done + reader.length <= self.context]
            reader = next((reader for reader in fitting if done + reader.length >= len(tokens)), fitting[-1])
            calls.append(self._call(reader, tokens[done : done + reader.length], done))
            done += reader.length
        return calls

    def steps(self, tokens: Array, start: int) -> list[Call]:
        """A call of `decode` for each token, from this position on."""
        return [self._call(self.decode, tokens[step : step + 1], start + step) for step in range(len(tokens))]

    def _call(self, reader: Reader, tokens: Array, start: int) -> Call:
        """Too few tokens are padded. Later calls overwrite the padding before any token can attend to it."""
        positions = np.arange(start, start + reader.length)
        given = {reader.tokens: np.pad(tokens, (0, reader.length - len(tokens))), reader.positions: positions}
        inputs = []
        for place, port in enumerate(self.entries[reader.entry].inputs):
            value = given[place] if place in given else causal_mask(port, positions)
            inputs.append(value.astype(port.dtype).reshape(port.shape))
        return Call(reader.entry, tuple(inputs))


def causal_mask(port: Port, positions: Array) -> Array:
    """A row for each position, which lets it attend to itself and what came before."""
    allowed = np.arange(port.shape[-1]) <= positions[:, None]
    if port.dtype == "bool":
        return allowed
    # A large finite number hides a token as well as -inf does, and gives no NaN where a model multiplies it by 0.
    return np.where(allowed, 0, 0.7 * np.finfo(port.dtype).min).astype(port.dtype)


def find_decoder(model: Model) -> Decoder | None:
    entries = list(entries_of(replace(model, links={})))
    readers = []
    for number, entry in enumerate(entries):
        shapes = {port.name: port.shape for port in entry.outputs}
        caches = [port.name for port in entry.inputs if shapes.get(port.name) == port.shape]
        if caches and entry.signature and (reader := _reader(number, entry.with_caches(caches))):
            entries[number] = entry.with_caches(caches)
            readers.append(reader)
    for decode in readers:
        entry = entries[decode.entry]
        logits = _logits(entry.outputs)
        if decode.length != 1 or logits is None:
            continue
        entries[decode.entry] = replace(entry, logits=logits)
        # A signature with other caches belongs to another model in the same file.
        shared = _cache_shapes(entry)
        prefills = [one for one in readers if one.length > 1 and _cache_shapes(entries[one.entry]) == shared]
        prefills.sort(key=lambda reader: reader.length)
        return Decoder(tuple(entries), decode, tuple(prefills), logits, _context(model, entry))
    return None


def _cache_shapes(entry: Entry) -> dict[str, tuple[int, ...]]:
    return {port.name: port.shape for port in entry.caches}


def _reader(number: int, entry: Entry) -> Reader | None:
    integers = [place for place, port in enumerate(entry.inputs) if port.dtype in ("int32", "int64")]
    if len(integers) != 2:
        return None
    # Names tell the two apart. Failing that, the tokens have a batch axis and the positions have none.
    tokens, positions = sorted(integers, key=lambda place: _looks_like_positions(entry.inputs[place]))
    length = math.prod(entry.inputs[tokens].shape)
    if entry.inputs[tokens].shape[-1:] != (length,) or math.prod(entry.inputs[positions].shape) != length:
        return None
    masks = (port for place, port in enumerate(entry.inputs) if place not in integers)
    return Reader(number, length, tokens, positions) if all(_is_mask(port, length) for port in masks) else None


def _looks_like_positions(port: Port) -> tuple[bool, int]:
    return "pos" in port.name.lower(), -len(port.shape)


def _is_mask(port: Port, length: int) -> bool:
    additive_or_boolean = port.dtype == "bool" or port.dtype.startswith("float")
    return additive_or_boolean and "mask" in port.name.lower() and math.prod(port.shape[:-1]) == length


def _logits(outputs: Sequence[Port]) -> int | None:
    """The widest row of floats. Some models also give their last hidden state."""
    rows = [
        place
        for place, port in enumerate(outputs)
        if port.dtype == "float32" and port.shape and math.prod(port.shape) == port.shape[-1] > 1
    ]
    return max(rows, key=lambda place: outputs[place].shape[-1], default=None)


def _context(model: Model, decode: Entry) -> int:
    """The length of the axis along which the caches are written. Layouts differ, so the shapes alone do not say."""
    sizes = {math.prod(port.shape) for port in decode.caches}
    lengths = [port.shape[-1] for port in decode.inputs if _is_mask(port, 1)]
    for op in model.ops():
        if op.kind == "DYNAMIC_UPDATE_SLICE" and op.input(0).size in sizes:
            pairs = zip(op.input(0).shape, op.input(1).shape, strict=False)
            lengths += [whole for whole, written in pairs if written == 1 < whole]
    return min(lengths, default=max(size for port in decode.caches for size in port.shape))
