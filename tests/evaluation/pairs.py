"""Pairs of models whose outputs a test can dictate."""

import numpy as np

import quantkit
from tests.builder import Net


def chooser(shape, which, then=None):
    """A model that hands back the first or second of its two inputs."""
    net = Net()
    inputs = [net.input(shape, name) for name in ("first", "second")]
    result = net("MUL", inputs[which], 1.0, name="y")
    return net.build(then(net, result) if then else result)


def compare_outputs(expected, actual, labels=None, then=None, shape=None, **options):
    """The comparison of two models that give these outputs, with samples on the first axis."""
    data = {"first": np.asarray(expected, np.float32), "second": np.asarray(actual, np.float32)}
    shape = shape or (1, *data["first"].shape[1:])
    if labels is not None:
        data["labels"] = np.asarray(labels)
    return quantkit.compare(chooser(shape, 0, then), chooser(shape, 1, then), data, **options)


def warned(comparison, text):
    return [warning for warning in comparison.warnings if text in warning]
