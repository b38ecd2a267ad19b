"""The window of a decoder: a model, derived from its decode signature, that reads many tokens in one call.

Decoding reads every weight once for each token, and the prefill signatures lack the head and most of the last block.
The window has every layer, runs at prefill speed and needs no cache. Its ops have the keys of those that they come from
and hold the same weight tensors, so what is measured or fitted in it holds for the decoder.
"""

import math
from dataclasses import replace

import numpy as np

from quantkit.formats.programs import export_program
from quantkit.graph.model import Model, Signature, Subgraph, Tensor, reachable
from quantkit.kernels import Array
from quantkit.language.chaining import inputs_of, outputs_of
from quantkit.language.decoder import Decoder
from quantkit.language.feeding import Feed
from quantkit.language.shortening import shortened
from quantkit.language.state import add_step
from quantkit.language.vectorize import Vectorizer
from quantkit.passes.inlining import inline_composites
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner

_NAME = "window"
# The most logits that one window gives back. A row has up to 262,144, so not every position can be judged.
_MAX_LOGITS = 1 << 23


def _judged_positions(decoder: Decoder, length: int) -> range:
    """They lie in the second half, where tokens have some context, as they do in use."""
    start = length // 2
    return range(start, min(length, start + max(1, _MAX_LOGITS // decoder.vocabulary)))


def window_sample(decoder: Decoder, tokens: Array) -> Sample:
    """Its label is the token that follows each row of logits, or -1 after the last token."""
    port = decoder.entry.inputs[decoder.decode.tokens]
    following = np.append(tokens[1:], -1)[_judged_positions(decoder, len(tokens))]
    return Sample((Call(0, (tokens[None].astype(port.dtype),)),), label=following)


def stepwise_sample(decoder: Decoder, tokens: Array, start: int, steps: int, pad: int | None) -> Sample:
    """The tokens as the runtime reads them: those before `start` by prefill, and then so many one by one."""
    end = min(start + steps, len(tokens) - 1)
    calls = (*decoder.prefill(tokens[:start], pad), *decoder.steps(tokens[start:end], start))
    return Sample(calls, label=tokens[start + 1 : end + 1])


def flattened(signature: Signature) -> Signature:
    """A copy with no composites."""
    flat = Model(reachable([signature.subgraph]), [signature]).copy()
    inline_composites(flat)
    return flat.signatures[0]


def flat_step(decoder: Decoder, runner: Runner | None = None) -> Signature:
    """A copy of the decode signature with no composites. Only caches of dynamic length need the runner."""
    step = flattened(next(one for one in decoder.model.signatures if one.name == decoder.entry.signature))
    if not all(tensor.is_static for tensor in step.subgraph.inputs):
        assert runner
        _fix_sizes(Model(reachable([step.subgraph]), [step]), decoder, runner)
    return step


def _fix_sizes(flat: Model, decoder: Decoder, runner: Runner) -> None:
    """Gives every tensor the shape that the runtime computes at the decoder's lengths."""
    (step,) = flat.signatures
    inputs = inputs_of(step)
    for port in (*decoder.entry.inputs, *decoder.entry.caches):
        inputs[port.name].shape = port.shape
    program = replace(export_program(flat, runner, "the decoder"), xnnpack=False)
    (rows,) = runner.ask("shapes", [program], {"subgraphs": [0], "run": True})
    runner.discard(program)
    shapes = dict(rows)
    for index, tensor in enumerate(step.subgraph.tensors()):
        tensor.shape = tuple(shapes.get(index, tensor.shape))
        tensor.shape_signature = None
    for op in (op for op in step.subgraph.ops if op.kind == "SHAPE"):
        op.output.make_constant(np.array(op.input(0).shape, op.output.dtype))
    step.subgraph.ops = [op for op in step.subgraph.ops if op.kind != "SHAPE"]


def window_of(model: Model, decoder: Decoder, length: int, runner: Runner | None = None) -> Model:
    """For a float model or a quantized one, and the decoder that was found in it. Raises NotVectorizable."""
    step = flat_step(decoder, runner)
    caches = [step.inputs[name] for name in decoder.caches]
    step = replace(step, subgraph=shortened(step.subgraph, caches, decoder.context, length))
    name = decoder.entry.outputs[decoder.logits].name
    logits = outputs_of(step)[name]

    new = Vectorizer(_NAME, length)
    tokens = Tensor(f"{_NAME}/tokens", "tokens", decoder.entry.inputs[decoder.decode.tokens].dtype, (1, length))
    calls = decoder.steps(np.zeros(length, np.int64), 0)
    inputs = inputs_of(step)
    linked = []
    for place, port in enumerate(decoder.entry.inputs):
        given = inputs[port.name]
        if decoder.decode.feeds[place] is Feed.LINKED:
            linked.append(new.shared(given))
            continue
        values = np.stack([call.inputs[place] for call in calls])
        fed = given.derive("fed", shape=values.shape, data=given.affine.quantize(values) if given.affine else values)
        new.stacks[given] = tokens if place == decoder.decode.tokens else fed
    add_step(new, step, decoder, logits)

    judged = _judged_positions(decoder, length)
    shape = (len(judged), math.prod(logits.shape))
    output = new.new("SLICE", [new.stack(logits, shape[1:]), [judged.start, 0], shape], shape, logits)
    output.name = name
    window = Subgraph(_NAME, _NAME, [tokens, *linked], [output], new.build.ops)
    window.prune(lambda _: True)
    return Model([on_weights_of(model, window)], [Signature(_NAME, window, {"tokens": 0}, {output.name: 0})])


def on_weights_of(model: Model, window: Subgraph) -> Subgraph:
    """Makes the window read the model's own constants, so that a fit in it changes the model."""
    constants = (tensor for graph in model.entry_subgraphs() for tensor in graph.tensors() if tensor.data is not None)
    weights = {tensor.key: tensor for tensor in constants}
    window.substitute({tensor: weights[tensor.key] for tensor in window.tensors() if tensor.key in weights})
    return window
