"""The two ways to get a layer's rows of data while the layers before it are being fitted.

A layer of a stateless entry point depends only on earlier ops, so an activation cache walks up to it. In a loop or a
stateful model, a layer's input depends on its own earlier outputs, so the whole model is run again.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.algorithms.algorithm import Context
from quantkit.algorithms.fitting.rows import (
    Picked,
    Rows,
    choose_positions,
    for_products,
    group_count,
    input_channels,
    input_pixels,
    input_rows,
    output_pixels,
    output_rows,
)
from quantkit.algorithms.fitting.shared import User, Weight
from quantkit.calibration.collect import collect
from quantkit.calibration.observers import Request, Values
from quantkit.data.store import Subset
from quantkit.evaluation.activation_cache import ActivationCache, Pick, Shapes
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.patches import patches
from quantkit.ops.layers import Layer
from quantkit.runtime.futures import awaited

# The float model runs through several layers at once, so that its widest tensors are never stored. Their rows may have
# so many values together.
_STRETCH_VALUES = 12e6
_STRETCH_LAYERS = 16


def _rows_per_sample(context: Context, layer: Layer, samples: int) -> int:
    return -(-context.workload.row_count(layer, group_count(layer)) // samples)


@dataclass(frozen=True)
class _FloatRows:
    """What the float layer read and wrote, at random positions of each sample."""

    pixels: Sequence[Array]
    """Of its input, for those positions."""
    inputs: Array
    outputs: Array


class CachedRows:
    """Rows for the layers of one entry point. They must be asked for in the order given."""

    def __init__(
        self, context: Context, source: Subgraph, quantized: Subgraph, users: Sequence[User], samples: Subset
    ) -> None:
        self._context = context
        self._floats = ActivationCache(source, context.runner, samples)
        self._samples = len(samples)
        self._waiting = deque((seed, user.layer) for seed, user in enumerate(users))
        self._ready: deque[_FloatRows | None] = deque()
        # The float model does not depend on the fits, so a thread keeps it some layers ahead.
        self._thread = ThreadPoolExecutor(1)
        self._ahead = self._thread.submit(self._next_float_rows)
        self._integers = ActivationCache(quantized, context.runner, samples)

    def _next_stretch(self) -> list[tuple[int, Layer]]:
        """Layers whose rows fit into memory together. It ends where the cache has least to store."""
        values = itertools.accumulate(self._row_values(layer) for _, layer in self._waiting)
        most = max(sum(1 for _ in itertools.takewhile(lambda total: total <= _STRETCH_VALUES, values)), 1)
        ends = list(itertools.islice(self._waiting, min(most, _STRETCH_LAYERS)))
        last = min(reversed(range(len(ends))), key=lambda at: self._floats.bytes_after(ends[at][1].op), default=-1)
        return [self._waiting.popleft() for _ in range(last + 1)]

    def _row_values(self, layer: Layer) -> int:
        groups = group_count(layer)
        rows = min(
            self._context.workload.row_count(layer, groups), self._samples * layer.op.output.size // layer.channels
        )
        return rows * (groups * layer.width + layer.channels)

    def _next_float_rows(self) -> list[_FloatRows | None]:
        """None for a layer whose input is not an activation."""
        stretch = self._next_stretch()
        layers = {seed: layer for seed, layer in stretch if self._floats.computes(layer.data)}
        picks: list[Pick] = []

        def picks_for(shapes: Shapes) -> list[Pick]:
            picks[:] = [pick for seed, layer in layers.items() for pick in self._picks(layer, seed, shapes)]
            return picks

        values = self._floats.pick_through(stretch[-1][1].op, picks_for) if stretch else []
        found = {
            seed: _FloatRows(pick.pixels or (), input_rows(layer, inputs), output_rows(layer, outputs))
            for (seed, layer), pick, inputs, outputs in zip(
                layers.items(), picks[::2], values[::2], values[1::2], strict=True
            )
        }
        return [found.get(seed) for seed, _ in stretch]

    def _picks(self, layer: Layer, seed: int, shapes: Shapes) -> tuple[Pick, Pick]:
        most = _rows_per_sample(self._context, layer, self._samples)
        random = np.random.default_rng(seed)
        picked = [
            Picked(data, output, choose_positions(output, layer.channels, most, random))
            for data, output in zip(shapes(layer.data), shapes(layer.op.output), strict=True)
        ]
        read = Pick(layer.data, input_channels(layer), input_pixels(layer, picked))
        return read, Pick(layer.op.output, layer.channels, output_pixels(picked))

    def rows(self, user: User) -> Rows | None:
        """None if its input is not an activation."""
        data = user.twin.data
        self._integers.run_before(user.twin.op)
        if not self._ready:
            self._ready += awaited(self._ahead)
            self._ahead = self._thread.submit(self._next_float_rows)
        floats = self._ready.popleft()
        if floats is None or not self._integers.holds(data):
            return None
        padding = data.affine.zero_point if data.affine else 0
        found = patches(self._integers.all_values(data), floats.pixels, input_channels(user.layer), padding)
        stored = for_products(input_rows(user.layer, found))
        inputs = data.affine.dequantize(stored) if data.affine else stored
        return Rows.centring(inputs, wanted=floats.outputs, float_inputs=floats.inputs)

    def close(self, finished: bool) -> None:
        """After an error the thread is not waited for, since the runner ends its work."""
        self._thread.shutdown(wait=finished)
        if finished:
            self._floats.close()
            self._integers.close()


_BySample = dict[int, tuple[int, Array]]
"""By sample number: how often the layer ran, and its rows as [group, row, value]."""


class ReplayedRows:
    """Rows from runs of the whole model, on whole sequences. Each layer's input must have its declared size."""

    def __init__(self, context: Context, model: Model, weights: Sequence[Weight], with_outputs: bool) -> None:
        """It sees at once what the layers read in the float model and, if asked, what they write."""
        self._context = context
        self._samples = context.fitting_samples
        # The users of one weight pool their rows, so each gives its share.
        self._most = {
            user: _rows_per_sample(context, user.layer, len(self._samples) * len(weight.users))
            for weight in weights
            for user in weight.users
        }
        self._seeds = {user: number for number, user in enumerate(self._most)}
        self._model = model
        self._entries = model.entry_subgraphs()
        runs = self._run_float(with_outputs) if weights else [[], []]
        self._float_inputs, self._wanted = (dict(zip(self._seeds, found, strict=False)) for found in runs)
        self._inputs: dict[User, _BySample] = {}

    def _run_float(self, with_outputs: bool) -> list[list[_BySample]]:
        """Later steps reuse the run."""
        users = list(self._seeds)
        memo = self._context.memo
        key = (self._model, with_outputs, *(user.layer.op for user in users))
        if key not in memo:
            inputs = {user: self._request(user, user.layer.data, True) for user in users}
            outputs = {user: self._request(user, user.layer.op.output, False) for user in users if with_outputs}
            memo.clear()  # An earlier run is of another model, and no smaller.
            memo[key] = [list(found.values()) for found in self._collect(self._model, inputs, outputs)]
        return memo[key]

    def run_quantized(self, quantized: Model, users: Sequence[User]) -> None:
        """See what these layers read in the quantized model as it now stands."""
        (self._inputs,) = self._collect(quantized, {user: self._request(user, user.twin.data, True) for user in users})

    def has_run(self, user: User) -> bool:
        return user in self._inputs

    def float_rows(self, user: User) -> Rows | None:
        """What the float layer reads. None if it never ran."""
        found = self._float_inputs[user]
        return Rows.centring(_joined(found, list(found))) if found else None

    def rows(self, user: User) -> Rows | None:
        """From the samples on which the layer ran equally often in both models. None if there are none."""
        exact = self._float_inputs[user]
        noisy = self._inputs[user]
        alike = [sample for sample, (runs, _) in exact.items() if sample in noisy and noisy[sample][0] == runs]
        if not alike:
            return None
        return Rows.centring(_joined(noisy, alike), _joined(self._wanted[user], alike), _joined(exact, alike))

    def _collect(self, model: Model, *groups: dict[User, Request]) -> list[dict[User, _BySample]]:
        context = self._context
        requests = [request for group in groups for request in group.values()]
        collected = collect(
            model, requests, self._samples, context.runner, context.evaluator.reference.entries, title="Replaying"
        )
        return [{user: collected.get(request, {}) for user, request in group.items()} for group in groups]

    def _request(self, user: User, tensor: Tensor, is_input: bool) -> Request:
        return Request(tensor.key, Values(partial(self._some_rows, user, is_input)))

    def _some_rows(self, user: User, is_input: bool, sample: int, runs: Array) -> tuple[int, Array]:
        """The positions depend only on the user and the sample, so they match across tensors and models."""
        layer = user.layer
        if user.subgraph in self._entries:
            # The first calls of a sequence are all alike, since the state starts empty. A fit to them would cancel
            # their rounding errors at the expense of the steady state, in which a stream spends its life.
            runs = runs[len(runs) // 2 :]
        declared = layer.op.output.shape
        output_shape = (len(runs) * declared[0], *declared[1:])
        random = np.random.default_rng([self._context.recipe.seed, self._seeds[user], sample])
        positions = choose_positions(output_shape, layer.channels, self._most[user], random)
        data = runs.reshape(-1, *layer.data.shape[1:]) if is_input else runs
        picks = [Picked(data.shape, output_shape, positions)]
        if is_input:
            return len(runs), input_rows(layer, patches([data], input_pixels(layer, picks), input_channels(layer)))
        return len(runs), output_rows(layer, patches([data], output_pixels(picks), layer.channels))


def _joined(found: _BySample, samples: Sequence[int]) -> Array:
    return for_products(np.concatenate([found[sample][1] for sample in samples], axis=1))
