"""A signature, derived from a decoder's, that reads a whole window of tokens in one call.

Decoding reads every weight once for each token, and the prefill signatures lack the head and most of the last block.
The window has every layer, runs at prefill speed and needs no cache. To the algorithms, the evaluator and the search
it is an ordinary stateless signature that shares its weights with the others. The written model lacks it.
"""

import math
from dataclasses import replace

import numpy as np

from quantkit.formats.programs import export_program
from quantkit.graph.model import Model, Op, Signature, Subgraph, Tensor, reachable
from quantkit.language.decoder import Decoder, causal_mask
from quantkit.language.shortening import shortened
from quantkit.language.vectorize import NotVectorizable, Vectorizer
from quantkit.passes.inlining import inline_composites
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner

WINDOW = "quantkit_window"
# The most logits that one window gives back. A row has up to 262,144, so not every position can be judged.
_MAX_LOGITS = 1 << 23


def judged_positions(decoder: Decoder, length: int) -> range:
    """They lie in the second half, where tokens have some context, as they do in use."""
    start = length // 2
    return range(start, min(length, start + max(1, _MAX_LOGITS // decoder.vocabulary)))


def with_window(model: Model, decoder: Decoder, length: int) -> Model:
    """The same model with the window as its first entry point. Raises NotVectorizable."""
    subgraph = _window(model, decoder, length)
    signature = Signature(WINDOW, subgraph, {"tokens": 0}, {"logits": 0})
    return replace(model, subgraphs=[subgraph, *model.subgraphs], signatures=[signature, *model.signatures])


def without_window(model: Model) -> Model:
    if not has_window(model):
        return model
    return replace(model, subgraphs=model.subgraphs[1:], signatures=model.signatures[1:])


def only_window(model: Model) -> Model:
    """The runtime prepares the weights of every signature, so what is not judged is left out."""
    return Model(model.subgraphs[:1], model.signatures[:1]) if has_window(model) else model


def export_judged(model: Model, runner: Runner, title: str) -> Program:
    """The part of a model that is judged: a decoder's window, or else all of it."""
    program = export_program(only_window(model), runner, title)
    if not has_window(model):
        return program
    return replace(program, entries=(replace(program.entries[0], logits=0),))


def has_window(model: Model) -> bool:
    return bool(model.signatures) and model.signatures[0].name == WINDOW


def _window(model: Model, decoder: Decoder, length: int) -> Subgraph:
    entry = decoder.entries[decoder.decode.entry]
    signature = next(signature for signature in model.signatures if signature.name == entry.signature)
    flat = Model(reachable([signature.subgraph])).copy()
    inline_composites(flat)
    step = flat.subgraphs[0]
    step.outputs = [step.outputs[signature.outputs[entry.outputs[decoder.logits].name]]]
    step.prune(lambda _: True)
    step = shortened(step, [signature.inputs[port.name] for port in entry.caches], decoder.context, length)
    (logits,) = step.outputs

    new = Vectorizer(WINDOW, length)
    tokens = Tensor(f"{WINDOW}/tokens", "tokens", entry.inputs[decoder.decode.tokens].dtype, (1, length))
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

    judged = judged_positions(decoder, length)
    shape = (len(judged), logits.size)
    output = new.new("SLICE", [new.stack(logits, [logits.size]), [judged.start, 0], shape], shape, logits)
    output.name = "logits"
    window = Subgraph(WINDOW, WINDOW, [tokens], [output], new.build.ops)
    window.prune(lambda _: True)
    if not {new.shared(tensor) for tensor in step.inputs}.isdisjoint(window.tensors()):
        raise NotVectorizable("it reads a cache before it has written the token's place in it")
    return window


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
