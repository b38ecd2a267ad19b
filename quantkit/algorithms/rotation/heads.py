"""Turns the values of each attention head. Attention only averages them, so the layer after it can turn them back."""

from functools import partial

import numpy as np

from quantkit.algorithms.rotation.reweighting import Reweighting
from quantkit.graph.model import Model, Signature
from quantkit.kernels import Array
from quantkit.kernels.hadamard import random_rotation
from quantkit.language.channels import cache_channels
from quantkit.language.decoder import Decoder


def with_values_turned(model: Model, decoder: Decoder, step: Signature, seed: int) -> tuple[Model, set[str]]:
    """A copy that computes the same function, and the keys of the weights whose inputs are now turned."""
    changes = Reweighting(model, step.subgraph.ops)
    found = cache_channels(step, decoder, changes.can_change)
    turned = set()
    for channels in found.caches.values():
        makers = [maker for maker in found.makers if maker.channels[0] <= channels.min() <= maker.channels[-1]]
        (maker,) = makers
        is_dense = len(maker.constants[0].shape) == 2 and channels.max() <= maker.channels[-1]
        if not (is_dense and found.is_plain[channels].all() and np.unique(channels).size == channels.size):
            continue
        readers = [(reader, _places(channels, reader.channels)) for reader in found.readers]
        if any(columns is None for _, columns in readers):
            continue
        rotation = random_rotation(channels.shape[1], np.random.default_rng(seed)).astype(np.float32)
        for constant in maker.constants:
            changes.change(constant, partial(_rows_turned, channels - maker.channels[0], rotation))
        for reader, columns in readers:
            if columns is not None and columns.size:
                changes.change(reader.constants[0], partial(_columns_turned, columns, rotation))
                turned.add(reader.constants[0].key)
    return changes.apply(), turned


def _places(channels: Array, columns: Array) -> Array | None:
    """[head, copy, channel]: where a reader takes the channels. None unless it takes each of them equally often."""
    ordered = np.sort(channels, axis=None)
    own = np.flatnonzero((columns >= ordered[0]) & (columns <= ordered[-1]) & np.isin(columns, ordered))
    own = own[np.argsort(columns[own], kind="stable")]
    copies = len(own) // channels.size
    if not np.array_equal(columns[own], np.repeat(ordered, copies)):
        return None
    return own.reshape(channels.size, copies)[np.searchsorted(ordered, channels)].swapaxes(1, 2)


def _rows_turned(rows: Array, rotation: Array, values: Array) -> Array:
    turned = values.reshape(len(values), -1).copy()
    turned[rows] = rotation.T @ turned[rows]
    return turned.reshape(values.shape)


def _columns_turned(columns: Array, rotation: Array, values: Array) -> Array:
    turned = values.copy()
    blocks = turned[:, columns]
    turned[:, columns] = (blocks.reshape(-1, len(rotation)) @ rotation).reshape(blocks.shape)
    return turned
