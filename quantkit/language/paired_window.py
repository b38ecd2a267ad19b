"""The window of an encoder-decoder: one graph from a sample and all its tokens to their logits, for a fit to walk.

What the encoder hands over is computed there just before it is read, so that little of it is alive at any time.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.graph.build import new_op
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Edges, Model, Op, Signature, Subgraph, Tensor, reachable
from quantkit.graph.traversal import closure
from quantkit.language.decoder import Decoder, Reader, caches_of
from quantkit.language.encoder_decoder import EncoderDecoder
from quantkit.language.feeding import Feed
from quantkit.language.window import flattened, on_weights_of, window_of
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner

_NAME = "window"


def signature_of(model: Model, pair: EncoderDecoder, entry: int) -> Signature:
    return next(signature for signature in model.signatures if signature.name == pair.entries[entry].signature)


def stepping_decoder(model: Model, pair: EncoderDecoder) -> Decoder:
    """A half with caches as a language model. Its outputs of state are renamed after the inputs that take them."""
    signature = signature_of(model, pair, pair.decoder)
    state = {pair.entry.inputs[target].name: source for source, target in pair.entry.feedback}
    outputs = {name: at for name, at in signature.outputs.items() if at not in state.values()} | state
    alone = Model(reachable([signature.subgraph]), [replace(signature, outputs=outputs, part="")])
    given = {pair.entry.inputs[position].name for position in pair.from_encoder}
    entry = entries_of(alone)[0].with_caches(state.keys() - given)
    feeds = {port.name: feed for port, feed in zip(pair.entry.inputs, pair.feeds, strict=True)}
    own = tuple(Feed.LINKED if isinstance(feed := feeds[port.name], int) else feed for port in entry.inputs)
    assert pair.entry.logits is not None
    logits = [port.name for port in entry.outputs].index(pair.entry.outputs[pair.entry.logits].name)
    caches = caches_of(alone, entry, LanguageMetadata())
    return Decoder(alone, (entry,), Reader(0, 1, own), (), logits, caches, pair.context)


def paired_window(model: Model, pair: EncoderDecoder, length: int, runner: Runner) -> Model:
    """Its last input takes the tokens: so many, unless the decoder rereads. Raises NotVectorizable."""
    encoder = flattened(signature_of(model, pair, pair.encoder)).subgraph
    if pair.rereads:
        decoder = _rereading(model, pair)
    else:
        (decoder,) = window_of(model, stepping_decoder(model, pair), length, runner).subgraphs
    keys = [tensor.key for tensor in signature_of(model, pair, pair.decoder).subgraph.inputs]
    sources = {keys[at]: encoder.inputs[feed] for at, feed in enumerate(pair.feeds) if isinstance(feed, int)}
    sources |= {keys[at]: encoder.outputs[position] for at, position in pair.from_encoder.items()}
    tokens, *others = decoder.inputs
    handed = [_handed_over(sources[port.key], port) for port in others]
    ops = _on_demand([*encoder.ops, *handed, *decoder.ops], tokens, decoder.outputs)
    window = Subgraph(_NAME, _NAME, [*encoder.inputs, tokens], decoder.outputs, ops)
    return Model(reachable([on_weights_of(model, window)]))


def paired_sample(pair: EncoderDecoder, sample: Sample, length: int) -> Sample:
    """For the window. Its padding repeats the stop."""
    port = pair.entry.inputs[pair.tokens]
    shape = port.shape if pair.rereads else (1, length)
    tokens = np.pad(sample.written, (0, shape[-1]), mode="edge")[: shape[-1]]
    return Sample((Call(0, (*sample.calls[0].inputs, tokens.astype(port.dtype).reshape(shape))),))


def _rereading(model: Model, pair: EncoderDecoder) -> Subgraph:
    """With the tokens as its first input. Its masks and positions are the same in every call, and become constants."""
    decoder = flattened(signature_of(model, pair, pair.decoder)).subgraph
    values = pair.step((np.zeros(0),) * len(pair.entries[pair.encoder].inputs), [0], 0).inputs
    inputs = [decoder.inputs[pair.tokens]]
    for port, feed, value in zip(decoder.inputs, pair.feeds, values, strict=True):
        if feed is Feed.LINKED or isinstance(feed, int):
            inputs.append(port)
        elif feed is not Feed.TOKENS:
            port.make_constant(value)
    assert pair.entry.logits is not None
    return replace(decoder, inputs=inputs, outputs=[decoder.outputs[pair.entry.logits]])


def _handed_over(source: Tensor, port: Tensor) -> Op:
    shape = np.array(port.dimensions if port.dimensions.count(-1) < 2 else (1, *port.dimensions[1:]), np.int32)
    constant = Tensor(f"{port.key}/shape", "shape", "int32", shape.shape, data=shape)
    return new_op(f"{port.key}/handed", "RESHAPE", [source, constant], [port])


def _on_demand(ops: Sequence[Op], tokens: Tensor, outputs: Sequence[Tensor]) -> list[Op]:
    """The ops that the outputs need. One that reads no tokens waits until one that does needs it."""
    edges = Edges(Subgraph(_NAME, _NAME, [], [], list(ops)))
    places = {op: place for place, op in enumerate(ops)}
    needed = closure(outputs, edges.sources)
    from_tokens = closure([tokens], edges.results)
    order: dict[Op, None] = {}

    def waiting(op: Op) -> list[Op]:
        return [other for other in map(edges.producer.get, op.operands) if other and other not in order]

    for op in (op for op in ops if any(tensor in needed and tensor in from_tokens for tensor in op.outputs)):
        order |= dict.fromkeys(sorted(closure([op], waiting), key=places.__getitem__))
    return list(order)
