"""Hand-made programs, so that readers are tested without a model."""

import numpy as np

from quantkit.data.feed import Feed
from quantkit.data.options import Samples
from quantkit.runtime.program import Entry, Port, Program


def port(name, shape, dtype="float32", **more):
    return Port(name, dtype, tuple(map(abs, shape)), tuple(shape), **more)


def entry(*inputs, signature=None, classes=3, **more):
    return Entry(signature, 0, inputs, (port("out", (1, classes)),), **more)


def program(shape, dtype="float32", classes=3, **more):
    return Program("", (entry(port("x", shape, dtype), classes=classes),), **more)


def program_of(*entries, **more):
    return Program("", entries, **more)


def feed(source, model, **options):
    return Feed(Samples(source, **options), model)


def values(samples, position=0):
    return np.concatenate([call.inputs[position] for sample in samples for call in sample.calls])


def labels(samples):
    return [value for sample in samples for value in ([None] if sample.label is None else sample.label.tolist())]


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
