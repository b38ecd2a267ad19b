"""Recognizes an encoder-decoder by its signatures, and finds what feeds each input of its decoder."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from quantkit.graph.interface import entries_of
from quantkit.graph.links import qualified, with_links
from quantkit.graph.model import Edges, Model, Subgraph, Tensor
from quantkit.graph.traversal import closure
from quantkit.language.decoder import cache_axes
from quantkit.language.encoder_decoder import EncoderDecoder, Feeds
from quantkit.language.feeding import Feed, Mask
from quantkit.runtime.program import Entry, Port

# How many tokens a decoder is given if the application chooses that. Every such model in use has this many positions.
_FREE_LENGTH = 128


class NotPaired(Exception):
    """The model looks like an encoder-decoder, but cannot be called as one. The message says why, as a clause."""

    signatures: tuple[str, ...] = ()
    """The names of what seem to be its two halves."""


def find_encoder_decoder(model: Model, stated: Mapping[str, str]) -> EncoderDecoder | None:
    """`stated` are the user's links. Of several decoders, one with caches is taken, or else the longest."""
    entries = entries_of(replace(model, links=stated))
    found = []
    problems = []
    for encoder, decoder in itertools.permutations(range(len(entries)), 2):
        try:
            found.append(_paired(model, entries, encoder, decoder, stated))
        except NotPaired as problem:
            problem.signatures = (str(entries[encoder].signature), str(entries[decoder].signature))
            problems.append(problem)
    if problems and not any(found):
        raise problems[0]
    return max(filter(None, found), key=lambda pair: (bool(pair.entry.feedback), pair.context), default=None)


def _paired(
    model: Model, entries: Sequence[Entry], first: int, second: int, stated: Mapping[str, str]
) -> EncoderDecoder | None:
    encoder, decoder = entries[first], entries[second]
    has_state = encoder.feedback or any(_same(a, b) for a in encoder.inputs for b in encoder.outputs)
    if has_state or not (encoder.signature and decoder.signature):
        return None
    tokens, rows = _token_input(model.subgraphs[decoder.subgraph])
    logits = None if tokens is None else _logits(decoder, decoder.inputs[tokens], rows)
    if tokens is None or logits is None:
        return None
    links = {**_found_links(encoder, decoder, logits), **stated}
    linked = list(with_links(entries, links))
    encoder, decoder = linked[first], linked[second]
    if {buffer for _, buffer in encoder.gives}.isdisjoint(buffer for _, buffer in decoder.takes):
        return None

    if -1 in decoder.inputs[tokens].shape_signature[1:]:
        decoder = _with_length(decoder)
    feeds = _feeds(model, encoder, decoder)
    linked[second] = replace(decoder, logits=logits)
    others = {}
    for number, other in enumerate(linked):
        if number not in (first, second) and other.takes and not _is_free(other):
            with suppress(NotPaired):  # It then has no samples, which a warning says.
                others[number] = _feeds(model, encoder, other)
    for number in (first, second, *others):
        unjudged = (at for at in range(len(linked[number].outputs)) if at != linked[number].logits)
        linked[number] = replace(linked[number], withheld=tuple(unjudged))
    context = _context(model, decoder, tokens, feeds)
    takes_text = _token_input(model.subgraphs[encoder.subgraph])[0] is not None
    return EncoderDecoder(links, tuple(linked), first, second, feeds, context, others, takes_text)


def _is_free(entry: Entry) -> bool:
    """Whether the application chooses how many tokens it takes."""
    return any(-1 in port.shape_signature[1:] for port in entry.inputs if _holds_ids(port))


def _feeds(model: Model, encoder: Entry, reader: Entry) -> Feeds:
    tokens, _ = _token_input(model.subgraphs[reader.subgraph])
    if tokens is None:
        raise NotPaired(f"{reader.signature} takes no tokens")
    shared = _shared_inputs(encoder, reader, _token_input(model.subgraphs[encoder.subgraph])[0])
    return tuple(_feed(reader, position, tokens, shared) for position in range(len(reader.inputs)))


def _same(first: Port, second: Port) -> bool:
    return (first.name, first.shape) == (second.name, second.shape)


def _holds_ids(value: Port | Tensor) -> bool:
    return value.dtype in ("int32", "int64")


def _token_input(subgraph: Subgraph) -> tuple[int | None, int]:
    """The input that is looked up in the table with the most rows, and how many those are."""
    edges = Edges(subgraph)

    def later_ids(tensor: Tensor) -> list[Tensor]:
        return [output for output in edges.results(tensor) if _holds_ids(output)]

    def rows(port: Tensor) -> int:
        operands = (one for ids in closure([port], later_ids) for op in edges.consumers[ids] for one in op.operands)
        return max((one.shape[0] for one in operands if len(one.shape) == 2 and not _holds_ids(one)), default=0)

    counts = {position: rows(port) for position, port in enumerate(subgraph.inputs) if _holds_ids(port)}
    best = max(counts, key=counts.__getitem__, default=None)
    return (best, counts[best]) if best is not None and counts[best] > 1 else (None, 0)


def _logits(decoder: Entry, tokens: Port, table_rows: int) -> int | None:
    """A row for each token, about as wide as the table is long. Either may be padded to a round number."""
    rows = math.prod(tokens.shape)
    fitting = (
        position
        for position, port in enumerate(decoder.outputs)
        if port.shape and math.prod(port.shape[:-1]) == rows == tokens.shape[-1]
        if not _holds_ids(port) and abs(port.shape[-1] - table_rows) <= table_rows // 10
    )
    return next(fitting, None) if tokens.shape else None


def _found_links(encoder: Entry, decoder: Entry, logits: int) -> dict[str, str]:
    """By name and shape, and what is left by shape alone, in the order of the numbers in the names."""
    taken = {position for position, _ in decoder.takes}
    inputs = [port for position, port in enumerate(decoder.inputs) if position not in taken]
    outputs = [
        (entry, port)
        for entry in (encoder, decoder)
        for position, port in enumerate(entry.outputs)
        if position not in dict(entry.gives) and not (entry is decoder and position == logits)
    ]
    pairs = [(entry, port, other) for entry, port in outputs for other in inputs if _same(port, other)]
    inputs = [port for port in inputs if all(port is not other for *_, other in pairs)]
    outputs = [(entry, port) for entry, port in outputs if all(port is not other for _, other, _ in pairs)]
    for shape, dtype in dict.fromkeys((port.shape, port.dtype) for port in inputs):
        takers = sorted((port for port in inputs if (port.shape, port.dtype) == (shape, dtype)), key=_by_number)
        givers = [(entry, port) for entry, port in outputs if (port.shape, port.dtype) == (shape, dtype)]
        if len(givers) == len(takers) and len({entry.signature for entry, _ in givers}) == 1:
            givers.sort(key=lambda giver: _by_number(giver[1]))
            pairs += [(*giver, taker) for giver, taker in zip(givers, takers, strict=True)]
    links = {}
    # Bare names link any further signature that reads tokens too, such as a prefill, but must not reach the encoder.
    for entry, output, input_ in pairs:
        source = output.name if output.name == input_.name else qualified(entry, output)
        is_ambiguous = any(_same(input_, port) for port in encoder.inputs)
        links[source] = qualified(decoder, input_) if is_ambiguous else input_.name
    return links


def _by_number(port: Port) -> tuple[list[int], list[str]]:
    """Words are compared from the end, since past_0_key becomes present_0_key."""
    return [int(digits) for digits in re.findall(r"\d{1,9}", port.name)], re.findall(r"[a-z]+", port.name.lower())[::-1]


def _with_length(decoder: Entry) -> Entry:
    linked = dict(decoder.takes)

    def sized(port: Port) -> Port:
        sizes = enumerate(zip(port.shape, port.shape_signature, strict=True))
        is_vector = len(port.shape) == 1
        shape = (_FREE_LENGTH if free == -1 and (axis or is_vector) else size for axis, (size, free) in sizes)
        return replace(port, shape=tuple(shape))

    inputs = (port if position in linked else sized(port) for position, port in enumerate(decoder.inputs))
    return replace(decoder, inputs=tuple(inputs))


def _shared_inputs(encoder: Entry, decoder: Entry, encoder_tokens: int | None) -> dict[int, int]:
    """The decoder's inputs that take one of the encoder's, as the mask of a padded text does."""
    offered = [(at, port) for at, port in enumerate(encoder.inputs) if at != encoder_tokens]
    found = {}
    for position, port in enumerate(decoder.inputs):
        fitting = [(at, other) for at, other in offered if other.shape_signature == port.shape_signature]
        fitting = [(at, other) for at, other in fitting if other.dtype == port.dtype]
        by_name = [at for at, other in fitting if other.name == port.name] or [at for at, _ in fitting]
        is_own = re.search("decoder|pos", port.name.lower()) or position in dict(decoder.takes)
        if len(by_name) == 1 and not is_own:
            found[position] = by_name[0]
    named = {at: source for at, source in found.items() if re.search("encoder|cross", decoder.inputs[at].name.lower())}
    return named or found


def _feed(decoder: Entry, position: int, tokens: int, shared: Mapping[int, int]) -> Feed | Mask | int:
    port = decoder.inputs[position]
    length = math.prod(decoder.inputs[tokens].shape)
    size = math.prod(port.shape)
    if position == tokens:
        return Feed.TOKENS
    if position in dict(decoder.takes):
        return Feed.LINKED
    if position in shared:
        return shared[position]
    if _holds_ids(port) and size == length:
        return Feed.VALID if "mask" in port.name.lower() else Feed.POSITIONS
    places = port.shape[-1] if port.shape else 0
    lengths = {length, *(size for _, state in decoder.feedback for size in decoder.inputs[state].shape)}
    if size == length * places and (places in lengths or "mask" in port.name.lower()):
        return Mask(places, places, appends=False)
    raise NotPaired(
        f"nothing is known to feed the input {port.name} of {decoder.signature}. If an output does, name the pair: "
        "--feedback OUTPUT=INPUT"
    )


def _context(model: Model, decoder: Entry, tokens: int, feeds: Feeds) -> int:
    length = math.prod(decoder.inputs[tokens].shape)
    if length > 1:
        if decoder.feedback:
            raise NotPaired(f"{decoder.signature} has caches, and none of its signatures takes one token at a time")
        return length
    state = [decoder.inputs[position] for _, position in decoder.feedback]
    axes = cache_axes(model.subgraphs[decoder.subgraph])
    lengths = [port.shape[axes[port.shape]] for port in state if port.shape in axes]
    lengths += [feed.places for feed in feeds if isinstance(feed, Mask)]
    context = max(lengths, default=_FREE_LENGTH if state else 1)
    if context < 2:
        raise NotPaired(f"{decoder.signature} takes one token, and no cache of those before it")
    return context
