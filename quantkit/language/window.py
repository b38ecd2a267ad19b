"""The window of a decoder: a model, derived from its decode signature, that reads many tokens in one call.

Decoding reads every weight once for each token, and the prefill signatures lack the head and most of the last block.
The window has every layer, runs at prefill speed and needs no cache. Its ops have the keys of those that they come from
and hold the same weight tensors, so what is measured or fitted in it holds for the decoder.
"""

import math

import numpy as np

from quantkit.graph.model import Model, Op, Signature, Subgraph, Tensor, reachable
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder, causal_mask
from quantkit.language.shortening import shortened
from quantkit.language.vectorize import NotVectorizable, Vectorizer
from quantkit.passes.inlining import inline_composites
from quantkit.runtime.program import Call, Sample

_NAME = "window"
# The most logits that one window gives back. A row has up to 262,144, so not every position can be judged.
_MAX_LOGITS = 1 << 23


def _judged_positions(decoder: Decoder, length: int) -> range:
    """They lie in the second half, where tokens have some context, as they do in use."""
    start = length // 2
    return range(start, min(length, start + max(1, _MAX_LOGITS // decoder.vocabulary)))


def window_sample(decoder: Decoder, tokens: Array) -> Sample:
    """Its label is the token that follows each row of logits, or -1 after the last token."""
    port = decoder.entries[decoder.decode.entry].inputs[decoder.decode.tokens]
    following = np.append(tokens[1:], -1)[_judged_positions(decoder, len(tokens))]
    return Sample((Call(0, (tokens[None].astype(port.dtype),)),), label=following)


def stepwise_sample(decoder: Decoder, tokens: Array, steps: int) -> Sample:
    """The same tokens as the runtime reads them: the first half by prefill, and then so many one by one."""
    start = _judged_positions(decoder, len(tokens)).start
    end = min(start + steps, len(tokens) - 1)
    calls = (*decoder.prefill(tokens[:start]), *decoder.steps(tokens[start:end], start))
    return Sample(calls, label=tokens[start + 1 : end + 1])


def window_of(model: Model, decoder: Decoder, length: int) -> Model:
    """For a float decoder or a quantized one. Raises NotVectorizable."""
    entry = decoder.entries[decoder.decode.entry]
    signature = next(signature for signature in model.signatures if signature.name == entry.signature)
    flat = Model(reachable([signature.subgraph])).copy()
    inline_composites(flat)
    step = flat.subgraphs[0]
    step.outputs = [step.outputs[signature.outputs[entry.outputs[decoder.logits].name]]]
    step.prune(lambda _: True)
    step = shortened(step, [signature.inputs[port.name] for port in entry.caches], decoder.context, length)
    (logits,) = step.outputs

    new = Vectorizer(_NAME, length)
    tokens = Tensor(f"{_NAME}/tokens", "tokens", entry.inputs[decoder.decode.tokens].dtype, (1, length))
    for place, port in enumerate(entry.inputs):
        if place == decoder.decode.tokens:
            stack = tokens
        elif place == decoder.decode.positions:
            stack = new.build.constant(np.arange(length, dtype=port.dtype))
        else:
            stack = new.build.constant(causal_mask(port, np.arange(length)))
        new.stacks[step.inputs[signature.inputs[port.name]]] = stack
    for op in step.ops:
        if op.kind == "DYNAMIC_UPDATE_SLICE" and new.is_shared(op.input(0)) and not new.is_shared(op.input(1)):
            _write_cache(new, op)
        else:
            new.add(op)

    judged = _judged_positions(decoder, length)
    shape = (len(judged), logits.size)
    output = new.new("SLICE", [new.stack(logits, [logits.size]), [judged.start, 0], shape], shape, logits)
    output.name = entry.outputs[decoder.logits].name
    window = Subgraph(_NAME, _NAME, [tokens], [output], new.build.ops)
    window.prune(lambda _: True)
    if not {new.shared(tensor) for tensor in step.inputs}.isdisjoint(window.tensors()):
        raise NotVectorizable("it reads a cache before it has written the token's place in it")
    weights = {tensor.key: tensor for tensor in signature.subgraph.tensors() if tensor.data is not None}
    window.substitute({tensor: weights[tensor.key] for tensor in window.tensors() if tensor.key in weights})
    return Model([window], [Signature(_NAME, window, {"tokens": 0}, {output.name: 0})])


def _write_cache(new: Vectorizer, op: Op) -> None:
    """Write every token's entry at once. The causal mask then hides from each token those that come after it."""
    cache, update = op.input(0), op.input(1)
    axes = [axis for axis, size in enumerate(cache.shape) if update.shape[axis] != size]
    if len(axes) != 1 or update.shape[axes[0]] != 1 or cache.shape[axes[0]] < new.count:
        raise NotVectorizable("it does not write one place of a cache for each token")
    (axis,) = axes
    outer = math.prod(cache.shape[:axis])
    inner = math.prod(cache.shape[axis + 1 :])
    entries = new.new("TRANSPOSE", [new.stack(update, (outer, inner)), [1, 0, 2]], (outer, new.count, inner), update)
    padding = [[0, 0], [0, cache.shape[axis] - new.count], [0, 0]]
    filled = new.new("PAD", [entries, padding], (outer, cache.shape[axis], inner), update)
    new.build.op("RESHAPE", [filled, np.array(cache.shape, np.int32)], [new.shared(op.output)])
