"""Recognizes a decoder by its signatures, and turns tokens into the calls that its runtime would make.

A decoder has a signature that takes a single token and gives the next token's logits, and usually others that take
many tokens at once to prefill. Once its parts are chained, each takes the tokens, their positions and perhaps masks,
and takes and gives back the state under the same names. The names of the signatures do not matter.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.graph.interface import entries_of
from quantkit.graph.model import AUXILIARY, Buffer, Model, Subgraph, reachable
from quantkit.kernels import Array
from quantkit.language.chaining import EMBEDDINGS, chained, slices_of_caches
from quantkit.language.feeding import Chunk, Feed, Mask, feeds_of, is_mask, value_of
from quantkit.runtime.program import Call, Entry, Port

# The lengths at which a model is run if the application chooses them. The file then stores a placeholder.
_DYNAMIC_CONTEXT = 1024
_DYNAMIC_PREFILL = 128


@dataclass(frozen=True)
class Reader:
    """A signature that reads tokens."""

    entry: int
    length: int
    """How many tokens one call takes."""
    feeds: tuple[Feed | Mask, ...]
    """What each of the entry's inputs takes."""

    @property
    def tokens(self) -> int:
        """Where they are among those inputs."""
        return self.feeds.index(Feed.TOKENS)


class Cache(NamedTuple):
    """State with a place for each token."""

    axis: int
    length: int


@dataclass(frozen=True)
class Decoder:
    model: Model
    """With its parts chained."""
    entries: tuple[Entry, ...]
    """That model's entry points, with the state left to the worker."""
    decode: Reader
    prefills: tuple[Reader, ...]
    """From the shortest to the longest."""
    logits: int
    """Where they are among the outputs of `decode`."""
    caches: Mapping[str, Cache]
    """By name. Any other state is a convolution's or a recurrence's."""
    context: int
    """How many tokens it can read."""

    @property
    def entry(self) -> Entry:
        """That of `decode`."""
        return self.entries[self.decode.entry]

    @property
    def vocabulary(self) -> int:
        return self.entry.outputs[self.logits].shape[-1]

    @property
    def shortest_cache(self) -> int:
        """A ring buffer is shorter than the context."""
        return min([self.context, *(cache.length for cache in self.caches.values())])

    def prefill(self, tokens: Array, pad: int | None = None) -> list[Call]:
        """The calls that put these tokens in the state.

        Later calls overwrite a cache's padding before any token attends to it. Other state would keep it, unless it is
        the model's own `pad` token.
        """
        may_pad = pad is not None or len(self.caches) == len(self.entry.caches)
        room = self.context if may_pad else len(tokens)
        calls = []
        done = 0
        while done < len(tokens):
            fitting = [reader for reader in (self.decode, *self.prefills) if done + reader.length <= room]
            reader = next((reader for reader in fitting if done + reader.length >= len(tokens)), fitting[-1])
            calls.append(self.call(reader, tokens[done : done + reader.length], done, pad or 0))
            done += reader.length
        return calls

    def steps(self, tokens: Array, start: int) -> list[Call]:
        """A call of `decode` for each token, from this position on."""
        return [self.call(self.decode, tokens[step : step + 1], start + step) for step in range(len(tokens))]

    def call(self, reader: Reader, tokens: Array, start: int, pad: int = 0) -> Call:
        chunk = Chunk(np.pad(tokens, (0, reader.length - len(tokens)), constant_values=pad), start, len(tokens))
        pairs = zip(reader.feeds, self.entries[reader.entry].inputs, strict=True)
        return Call(reader.entry, tuple(value_of(feed, port, chunk) for feed, port in pairs))


def find_decoder(model: Model, about: LanguageMetadata | None = None) -> Decoder | None:
    """If it has signatures for several cache lengths, those for the longest are taken."""
    about = about or LanguageMetadata()
    whole = chained(model, about)
    entries = list(entries_of(replace(whole, links={})))
    readers = []
    caches = {}
    for number, entry in enumerate(entries):
        shapes = {port.name: port.shape for port in entry.outputs}
        state = [port.name for port in entry.inputs if shapes.get(port.name) == port.shape]
        if not state or not entry.signature:
            continue
        entry = _with_lengths(entry.with_caches(state))
        caches[number] = caches_of(whole, entry, about)
        # With no metadata a ring buffer passes for other state, and any of its axes may be what a mask covers.
        lengths = {size for port in entry.caches if port.name not in caches[number] for size in port.shape}
        lengths |= {cache.length for cache in caches[number].values()}
        if feeds := feeds_of(entry.inputs, lengths, about.sliding_window):
            entries[number] = entry
            readers.append(Reader(number, math.prod(entry.inputs[feeds.index(Feed.TOKENS)].shape), tuple(feeds)))
    decodes = [one for one in readers if one.length == 1 and _logits(entries[one.entry].outputs) is not None]
    if not decodes:
        return None
    decode = max(decodes, key=lambda one: _context(entries[one.entry], one, caches[one.entry]))
    entry = entries[decode.entry]
    logits = _logits(entry.outputs)
    assert logits is not None
    entries[decode.entry] = replace(entry, logits=logits)
    # A signature with other caches is for another length, or belongs to another model in the same file.
    prefills = [one for one in readers if one.length > 1 and _shapes(entries[one.entry]) == _shapes(entry)]
    prefills.sort(key=lambda reader: reader.length)
    own = caches[decode.entry]
    return Decoder(whole, tuple(entries), decode, tuple(prefills), logits, own, _context(entry, decode, own))


def lacks_parts(model: Model) -> bool:
    """Whether it has a decoder's signature that takes embeddings, and nothing that makes them."""
    takes_embeddings = any(EMBEDDINGS in one.inputs and "logits" in one.outputs for one in model.signatures)
    return takes_embeddings and not any(signature.part for signature in model.signatures)


def buffers_of(model: Model, decoder: Decoder, about: LanguageMetadata) -> dict[str, Buffer]:
    """For the model as it is, before its parts are chained."""
    made = (name for signature in model.signatures if signature.part == AUXILIARY for name in signature.outputs)
    buffers = {name: Buffer(name, "passed") for name in made}
    for port in decoder.entry.caches:
        buffers[port.name] = Buffer(port.name, "cache" if port.name in decoder.caches else "state")
    buffers |= {port: buffers[state.name] for state in about.state if state.name in buffers for port in state.ports}
    buffers |= {name: buffers[cache] for name, cache in slices_of_caches(model) if cache in buffers}
    taken = (name for signature in model.signatures for name in signature.inputs if name.endswith(EMBEDDINGS))
    logits = decoder.entry.outputs[decoder.logits].name
    return buffers | {name: Buffer(name, "embeddings") for name in taken} | {logits: Buffer(logits, "logits")}


def _shapes(entry: Entry) -> dict[str, tuple[int, ...]]:
    return {port.name: port.shape for port in entry.caches}


def _free_axes(port: Port) -> list[int]:
    """Those whose size the application chooses, other than the batch."""
    is_vector = len(port.shape) == 1
    return [axis for axis, size in enumerate(port.shape_signature) if size == -1 and (axis or is_vector)]


def _with_lengths(entry: Entry) -> Entry:
    def sized(port: Port, is_state: bool) -> Port:
        shape = list(port.shape)
        for axis in _free_axes(port):
            is_context = is_state or (is_mask(port) and axis == len(shape) - 1)
            shape[axis] = _DYNAMIC_CONTEXT if is_context else _DYNAMIC_PREFILL
        return replace(port, shape=tuple(shape))

    inputs = tuple(sized(port, False) for port in entry.inputs)
    return replace(entry, inputs=inputs, caches=tuple(sized(port, True) for port in entry.caches))


def _logits(outputs: Sequence[Port]) -> int | None:
    """The widest row of real numbers. Some models also give their last hidden state."""
    rows = [
        place
        for place, port in enumerate(outputs)
        if (port.dtype.startswith("float") or port.scale) and port.shape and math.prod(port.shape) == port.shape[-1] > 1
    ]
    return max(rows, key=lambda place: outputs[place].shape[-1], default=None)


def caches_of(model: Model, entry: Entry, about: LanguageMetadata) -> dict[str, Cache]:
    """The bundle says along which axis each is written. Failing that the graph does, since layouts differ."""
    stated = {buffer.name: buffer.axis for buffer in about.state}
    written = cache_axes(model.subgraphs[entry.subgraph])
    found = {}
    for port in entry.caches:
        axis = stated.get(port.name, next(iter(_free_axes(port)), written.get(port.shape)))
        if axis is not None and 0 <= axis < len(port.shape):
            found[port.name] = Cache(axis, port.shape[axis])
    return found


def cache_axes(subgraph: Subgraph) -> dict[tuple[int, ...], int]:
    """By the shape of each tensor that is updated in part, the axis along which that is."""
    written: dict[tuple[int, ...], int] = {}
    for op in (op for inner in reachable([subgraph]) for op in inner.ops if op.kind == "DYNAMIC_UPDATE_SLICE"):
        pairs = enumerate(zip(op.input(0).shape, op.input(1).shape, strict=False))
        written |= {op.input(0).shape: axis for axis, (whole, part) in pairs if part < whole}
    return written


def _context(entry: Entry, reader: Reader, caches: Mapping[str, Cache]) -> int:
    lengths = [cache.length for cache in caches.values()]
    lengths += [feed.places for feed in reader.feeds if isinstance(feed, Mask)]
    return max(lengths, default=max(size for port in entry.caches for size in port.shape))
