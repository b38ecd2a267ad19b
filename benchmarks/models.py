"""Generated float models, for measurements that need a certain size or a certain op."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantkit.formats.exporter import write_model
from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Tensor
from quantkit.kernels import Array

Middle = Callable[[Builder, Tensor], Tensor]


def normal(*shape: int, scale: float = 1.0, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def _write(path: Path, build: Builder, first: Tensor, last: Tensor) -> Path:
    with path.open("wb") as file:
        write_model(Model([build.subgraph([first], [last])]), file)
    return path


def dense_chain(path: Path, layers: int, width: int) -> Path:
    build = Builder("chain")
    first = x = build.tensor((1, width))
    for layer in range(layers):
        weights = normal(width, width, scale=0.02 * width**-0.5, seed=layer)
        weights[np.diag_indices(width)] += 1  # Near the identity, so that values keep their size at any depth.
        x = build("FULLY_CONNECTED", x, weights, None, shape=x.shape)
    return _write(path, build, first, x)


def convolutions(path: Path, between: Middle, layers: int, size: int) -> Path:
    """32 channels of 32 by 32 pixels, with the same op after each layer but the last."""
    build = Builder("cnn")
    first = x = build.tensor((1, 32, 32, 32))
    for layer in range(layers):
        weights = normal(32, size, size, 32, scale=(32 * size * size) ** -0.5, seed=layer)
        bias = normal(32, scale=0.1)
        x = build("CONV_2D", x, weights, bias, shape=x.shape, padding=codes.SAME, strideH=1, strideW=1)
        x = between(build, x) if layer < layers - 1 else x
    return _write(path, build, first, x)


def tanh_chain(path: Path, layers: int, width: int) -> Path:
    """Two ops for each layer. The weights are rotations, so that the signal neither dies nor saturates at any depth."""
    build = Builder("chain")
    first = x = build.tensor((1, width))
    for layer in range(layers):
        rotation = np.linalg.qr(normal(width, width, seed=layer))[0] * np.float32(1.02)
        x = build("TANH", build("FULLY_CONNECTED", x, rotation, None, shape=x.shape), shape=x.shape)
    return _write(path, build, first, x)
