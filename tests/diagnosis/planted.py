"""Models of 20 layers, healthy but for one fault."""

import numpy as np

from tests.builder import Net

WIDTH, DEPTH = 16, 20


def rotation(random):
    """It passes signal and error on unchanged, so healthy layers all matter alike."""
    return np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0].astype(np.float32)


def chain(fault=None, at=11, seed=0, depth=DEPTH):
    """`fault(net, x)` makes the layers at that place. The one that should be blamed is named `planted`."""
    net = Net(seed=seed)
    x, net.turned = net.input([1, 8, WIDTH]), np.eye(WIDTH)
    for place in range(depth):
        if fault and place == at:
            x = fault(net, x)
        else:
            turn = rotation(net.random)
            x, net.turned = layer(net, x, turn, f"layer{place}"), turn @ net.turned
    return net.build(x)


def layer(net, x, weights, name, bias=0.0, activation=0):
    bias = np.zeros(len(weights), np.float32) + np.float32(bias)
    return net.dense(x, weights=weights.astype(np.float32), bias=bias, name=name, activation=activation)


def samples(count=64, seed=1):
    return np.random.default_rng(seed).normal(size=(count, 8, WIDTH)).astype(np.float32)


def uneven_channels(net, x):
    """Two loud channels, which nothing reads."""
    loud = np.concatenate([rotation(net.random), 60 * rotation(net.random)[:2]])
    return layer(net, layer(net, x, loud, "planted"), np.eye(WIDTH, WIDTH + 2), "after")


def outliers(net, x):
    """One channel is zero but for rare spikes, and nothing reads it."""
    spiky = np.concatenate([np.eye(WIDTH), -np.eye(WIDTH), 300 * rotation(net.random)[:1]])
    bias = np.concatenate([np.zeros(2 * WIDTH), [-300 * 2.4]])
    planted = layer(net, x, spiky, "planted", bias, activation=1)
    return layer(net, planted, np.concatenate([np.eye(WIDTH), -np.eye(WIDTH), np.zeros((WIDTH, 1))], 1), "after")


def shared_scale(net, x):
    quiet, loud = layer(net, x, rotation(net.random), "planted"), layer(net, x, 50 * rotation(net.random), "loud")
    both = net("CONCATENATION", quiet, loud, shape=[1, 8, 2 * WIDTH], axis=2, name="both")
    return layer(net, both, np.eye(WIDTH, 2 * WIDTH), "after")


def weight_outliers(net, x):
    """Each row has one huge weight, on an input that is always zero."""
    padded = layer(net, x, np.eye(2 * WIDTH, WIDTH), "before")
    return layer(net, padded, np.concatenate([rotation(net.random), 30 * np.eye(WIDTH)], 1), "planted")


def uneven_weights(net, x):
    """Harmless with a scale per channel. The loud rows are always cut off by the RELU."""
    turn = rotation(net.random)
    bias = np.concatenate([np.zeros(2 * WIDTH), [-500, -500]])
    planted = layer(net, x, np.concatenate([turn, -turn, 60 * turn[:2]]), "planted", bias, activation=1)
    return layer(net, planted, np.concatenate([np.eye(WIDTH), -np.eye(WIDTH), np.zeros((WIDTH, 2))], 1), "after")


def rare_direction(net, x):
    """The only layer whose range depends on the samples' last feature."""
    stretch = np.diag([1.0] * (WIDTH - 1) + [8.0]) @ net.turned.T
    return layer(net, layer(net, x, stretch, "planted"), np.linalg.inv(stretch), "after")
