"""Evens out the channels of a decoder's caches, each of which has one scale for all its channels.

The keys' factors go into the key and query layers, or into the gains of their norms. The two channels that the rotary
positions turn into each other share one. The values' factors go into the value and output layers.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from quantkit.algorithms.rotation.reweighting import Reweighting
from quantkit.graph.model import Model, Signature, Tensor
from quantkit.kernels import Array
from quantkit.language.channels import CacheChannels, cache_channels
from quantkit.language.decoder import Decoder

# The share of the difference that is taken out, in octaves. A channel's noise counts less the quieter it is, and what a
# factor gives the cache it takes from the queries or the output layer's weights.
_STRENGTH = 0.75
_MAX_FACTOR = 16.0


def with_caches_equalized(
    model: Model, decoder: Decoder, step: Signature, peaks: Mapping[str, Array], keeps: Callable[[Tensor], bool]
) -> tuple[Model, list[str]]:
    """A copy that computes the same function, and the names of the caches that could not be equalized.

    `peaks` has the largest value of each channel, by cache. Weights that it `keeps` get no factor on a column.
    """
    changes = Reweighting(model, step.subgraph.ops)
    found = cache_channels(step, decoder, changes.can_change)
    is_free = found.is_free.copy()
    for reader in found.readers:
        if is_free[reader.channels].any() and keeps(reader.constants[0]):
            is_free[np.isin(found.group, found.group[reader.channels])] = False
    free = [name for name, channels in found.caches.items() if name in peaks and is_free[channels].all()]
    factors = _factors(found, {name: peaks[name] for name in free})
    for maker in (maker for maker in found.makers if (factors[maker.channels] != 1).any()):
        for constant in maker.constants:
            changes.change(constant, partial(_rows_scaled, factors[maker.channels]))
    for reader in (reader for reader in found.readers if (factors[reader.channels] != 1).any()):
        changes.change(reader.constants[0], partial(np.multiply, 1 / factors[reader.channels]))
    return changes.apply(), [name for name in decoder.caches if name not in free]


def _factors(found: CacheChannels, peaks: Mapping[str, Array]) -> Array:
    """For every channel."""
    by_group = np.ones(len(found.group), np.float32)
    for name, seen in peaks.items():
        groups = found.group[found.caches[name].reshape(-1)]
        loudest = np.zeros(len(by_group))
        np.maximum.at(loudest, groups, seen)
        if loudest.all(where=np.isin(np.arange(len(loudest)), groups)) and np.isfinite(seen).all():
            typical = np.exp(np.log(loudest[groups]).mean())
            by_group[groups] = np.clip((typical / loudest[groups]) ** _STRENGTH, 1 / _MAX_FACTOR, _MAX_FACTOR)
    return (by_group[found.group] ** found.power).astype(np.float32)


def _rows_scaled(factors: Array, values: Array) -> Array:
    """For weights, a bias or a gain."""
    return (values.reshape(len(factors), -1) * factors[:, None]).reshape(values.shape)
