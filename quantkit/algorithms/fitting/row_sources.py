"""The two ways to get a layer's rows of data while the layers before it are being fitted.

A layer of a stateless entry point depends only on earlier ops, so an activation cache walks up to it. In a loop or a
stateful model, a layer's input depends on its own earlier outputs, so the whole model is run again.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.algorithms.algorithm import Context
from quantkit.algorithms.fitting.rows import (
    Picked,
    RowReader,
    Rows,
    choose_positions,
    for_products,
    group_count,
    output_rows,
    row_reader,
)
from quantkit.algorithms.fitting.shared import User, Weight
from quantkit.calibration.collect import collect
from quantkit.calibration.observers import Request, Values
from quantkit.data.store import Subset
from quantkit.evaluation.activation_cache import ActivationCache
from quantkit.graph.model import Model, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import Layer
from quantkit.runtime.futures import awaited


def _rows_per_sample(context: Context, layer: Layer, samples: int) -> int:
    return -(-context.workload.row_count(layer, group_count(layer)) // samples)


@dataclass(frozen=True)
class _FloatRows:
    """What the float layer read and wrote, at random positions of each sample."""

    read: RowReader
    """Takes those positions."""
    inputs: Array
    outputs: Array


class CachedRows:
    """Rows for the layers of one entry point. They must be asked for in the order given."""

    def __init__(
        self, context: Context, source: Subgraph, quantized: Subgraph, users: Sequence[User], samples: Subset
    ) -> None:
        self._context = context
        self._floats = ActivationCache(source, context.runner, samples)
        self._integers = ActivationCache(quantized, context.runner, samples)
        self._waiting = iter(enumerate(users))
        # The float model does not depend on the fits, so a thread keeps it one layer ahead.
        self._thread = ThreadPoolExecutor(1)
        self._ahead = self._start_next()

    def _start_next(self) -> Future[_FloatRows | None] | None:
        number, user = next(self._waiting, (0, None))
        return self._thread.submit(self._float_rows, user.layer, number) if user else None

    def _float_rows(self, layer: Layer, seed: int) -> _FloatRows | None:
        floats = self._floats
        floats.run_through(layer.op)
        if not floats.holds(layer.data):
            return None
        most = _rows_per_sample(self._context, layer, sum(floats.shard_sizes))
        random = np.random.default_rng(seed)
        picks = [
            Picked(data, output, choose_positions(output, layer.channels, most, random))
            for data, output in zip(floats.shapes(layer.data), floats.shapes(layer.op.output), strict=True)
        ]
        read = row_reader(layer, picks)
        outputs = output_rows(layer, floats.all_values(layer.op.output), picks)
        return _FloatRows(read, read(floats.all_values(layer.data), 0), outputs)

    def rows(self, user: User) -> Rows | None:
        """None if its input is not an activation."""
        assert self._ahead is not None
        data = user.twin.data
        self._integers.run_before(user.twin.op)
        floats = awaited(self._ahead)
        self._ahead = self._start_next()
        if floats is None or not self._integers.holds(data):
            return None
        padding = data.affine.zero_point if data.affine else 0
        stored = for_products(floats.read(self._integers.all_values(data), padding))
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
        return len(runs), row_reader(layer, picks)([data], 0) if is_input else output_rows(layer, [data], picks)


def _joined(found: _BySample, samples: Sequence[int]) -> Array:
    return for_products(np.concatenate([found[sample][1] for sample in samples], axis=1))
