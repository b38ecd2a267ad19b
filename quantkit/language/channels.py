"""Follows each channel of a decode step from the layer or gain that makes it, through the caches, to its readers.

Every such channel has a number, and each tensor gets an array of the numbers of its values. That shows which channels
of a cache can be rescaled or mixed by a change of constants alone, whatever the layout, the grouping of the heads or
the pairs that the rotary positions turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.graph.model import Op, Signature, Tensor
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder
from quantkit.language.state import cache_writes, in_order
from quantkit.ops.layers import layer_of
from quantkit.ops.table import RESHAPES


class Numbered(NamedTuple):
    constants: tuple[Tensor, ...]
    channels: Array
    """One for each row of a maker's weights and bias, each value of a gain, or each column of a reader's weights."""


@dataclass(frozen=True)
class CacheChannels:
    """The arrays have a value for each channel."""

    makers: list[Numbered]
    readers: list[Numbered]
    caches: dict[str, Array]
    """By name, the channels of one entry as [head, channel]."""
    group: Array
    """The channels of one group must be rescaled together."""
    power: Array
    """1 for those that take the group's factor, as keys do, and -1 for those that take its inverse, as queries do."""
    is_free: Array
    """Whether rescaling its group changes nothing else."""
    is_plain: Array
    """Whether it is also only moved and averaged, so that it can be mixed with the others of its head."""


def cache_channels(step: Signature, decoder: Decoder, can_change: Callable[[Tensor], bool]) -> CacheChannels:
    """For a step with no composites."""
    tracer = _Tracer(can_change)
    writes = cache_writes(step, decoder)
    entries = {}
    logits = step.subgraph.outputs[step.outputs[decoder.entry.outputs[decoder.logits].name]]
    others = [port for port in step.subgraph.outputs if port not in {write.after for write in writes}]
    for item in in_order(step, [logits, *others], writes):
        if isinstance(item, Op):
            tracer.follow(item)
        elif item.entry in tracer.numbers:
            shape = (*item.after.shape[: item.axis], 1, *item.after.shape[item.axis + 1 :])
            entry = tracer.numbers[item.entry].reshape(shape)
            tracer.numbers |= dict.fromkeys((item.before, item.after), np.broadcast_to(entry, item.after.shape))
            entries[item.name] = entry.reshape(-1, np.squeeze(entry, item.axis).shape[-1])
    tracer.fix(others)
    return tracer.result(entries)


class _Tracer:
    def __init__(self, can_change: Callable[[Tensor], bool]) -> None:
        self.numbers: dict[Tensor, Array] = {}
        self._can_change = can_change
        self._count = 0
        self._makers: list[Numbered] = []
        self._readers: list[Numbered] = []
        self._fixed: list[Array] = []
        self._multiplied: list[Array] = []
        self._added: list[Array] = []
        self._opposed: list[Array] = []

    def fix(self, tensors: Sequence[Tensor]) -> None:
        self._fixed += [np.unique(self.numbers[tensor]) for tensor in tensors if tensor in self.numbers]

    def follow(self, op: Op) -> None:
        numbered = [tensor for tensor in op.operands if tensor in self.numbers]
        gains = [t for t in op.operands if t.data is not None and op.output.shape[-1:] == (t.size,) == t.shape[-1:]]
        if op.kind == "FULLY_CONNECTED" and (layer := layer_of(op)):
            self._read(layer.data, layer.weights)
            self._make(op, tuple(filter(None, (layer.weights, layer.bias))))
        elif op.kind == "MUL" and gains and gains[0].size > 1:
            self.fix(numbered)
            self._make(op, (gains[0],))
        elif numbered and (op.activation or not self._passes_on(op, numbered)):
            self.fix(numbered)

    def _make(self, op: Op, constants: tuple[Tensor, ...]) -> None:
        channels = np.arange(self._count, self._count + op.output.shape[-1], dtype=np.int32)
        self._count += len(channels)
        self._makers.append(Numbered(constants, channels))
        self.numbers[op.output] = np.broadcast_to(channels, op.output.shape)
        if op.activation or not all(map(self._can_change, constants)):
            self._fixed.append(channels)

    def _read(self, data: Tensor, weights: Tensor) -> None:
        if data in self.numbers and data.size == weights.shape[1] and self._can_change(weights):
            self._readers.append(Numbered((weights,), self.numbers[data].reshape(-1)))
        else:
            self.fix([data])

    def _passes_on(self, op: Op, numbered: list[Tensor]) -> bool:
        """Numbers the op's results, if it is linear in a way that is known here."""
        arrays = [self.numbers[tensor] for tensor in numbered]
        results: Sequence[Array] | None = None
        if op.kind == "BATCH_MATMUL":
            return self._product(op)
        if op.kind in ("ADD", "SUB") and len(arrays) == 2:
            self._added.append(_pairs(*arrays))
            results = [np.broadcast_to(arrays[0], op.output.shape)]
        elif op.kind == "MUL" and len(arrays) == 1:
            if any(tensor.size > 1 for tensor in op.operands if tensor not in numbered):
                self._multiplied.append(np.unique(arrays[0]))
            results = [np.broadcast_to(arrays[0], op.output.shape)]
        elif all(tensor in numbered for tensor in op.operands if tensor.dtype.startswith("float")):
            results = _moved(op, arrays)
        self.numbers |= dict(zip(op.outputs, results or (), strict=False))
        return results is not None

    def _product(self, op: Op) -> bool:
        """Queries meet keys channel by channel, and the shares that result average each channel of the values."""
        left, right = (self.numbers.get(tensor) for tensor in op.operands)
        if right is None:
            return False
        right = right.swapaxes(-1, -2) if op.options.get("adjY") else right
        if left is None:
            if is_average := bool((right == right[..., :1, :]).all()):
                self.numbers[op.output] = np.broadcast_to(right[..., :1, :], op.output.shape)
            return is_average
        left = left.swapaxes(-1, -2) if op.options.get("adjX") else left
        if meets_keys := bool((right == right[..., :1]).all()):
            self._opposed.append(_pairs(left, right[..., :1].swapaxes(-1, -2)))
        return meets_keys

    def result(self, caches: dict[str, Array]) -> CacheChannels:
        added, opposed = (
            np.concatenate([np.zeros((2, 0), np.int32), *p], axis=1) for p in (self._added, self._opposed)
        )
        alike = _components(self._count, added)
        group = _components(self._count, np.concatenate([added, opposed], axis=1))
        is_cached = np.isin(alike, alike[_joined([entry.reshape(-1) for entry in caches.values()])])
        unpaired = opposed[0, is_cached[opposed[0]] == is_cached[opposed[1]]]
        is_free = ~np.isin(group, group[_joined([*self._fixed, unpaired])])
        is_plain = is_free & (np.bincount(group)[group] == 1)
        is_plain[_joined(self._multiplied)] = False
        return CacheChannels(self._makers, self._readers, caches, group, np.where(is_cached, 1, -1), is_free, is_plain)


def _moved(op: Op, arrays: list[Array]) -> Sequence[Array] | None:
    """The same move on the numbers. None if the op is no move that is known here."""
    first, shape = arrays[0], op.output.shape
    settings = [tensor.data for tensor in op.operands if not tensor.dtype.startswith("float")]
    if op.kind in (*RESHAPES, "CAST", "NEG"):
        return [first.reshape(shape)]
    if op.kind == "BROADCAST_TO":
        return [np.broadcast_to(first, shape)]
    if op.kind in ("CONCATENATION", "PACK"):
        return [(np.stack if op.kind == "PACK" else np.concatenate)(arrays, axis=op.options.get("axis", 0))]
    known = [values for values in settings if values is not None]
    if len(known) < len(settings):
        return None
    if op.kind == "TRANSPOSE":
        return [first.transpose(known[0])]
    if op.kind == "TILE":
        return [np.tile(first, known[0])]
    if op.kind == "SLICE":
        return [first[tuple(slice(begin, begin + size) for begin, size in zip(known[0], shape, strict=True))]]
    if op.kind in ("SPLIT", "SPLIT_V"):
        axis = known[-1].item()
        return np.split(first, np.cumsum([part.shape[axis] for part in op.outputs[:-1]], dtype=int), axis)
    return None


def _pairs(first: Array, second: Array) -> Array:
    """[2, pair]"""
    return np.stack([side.reshape(-1) for side in np.broadcast_arrays(first, second)])


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int32), *arrays])


def _components(count: int, pairs: Array) -> Array:
    """For each channel, the lowest of those that the pairs connect it with."""
    lowest = np.arange(count)
    while (lowest[pairs[0]] != lowest[pairs[1]]).any():
        ends = lowest[pairs]
        np.minimum.at(lowest, ends.max(axis=0), ends.min(axis=0))
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
    return lowest
