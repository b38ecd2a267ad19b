"""Fits the layers in order, each to the float layer's output from what the quantized layers before it give."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.activation_cache import Frontier
from quantkit.algorithms.channel_flow import shared_weights
from quantkit.algorithms.effort import Effort
from quantkit.algorithms.layer_fit import ACTIVATION_LIMITS, Rows, correct_bias, fit_weights
from quantkit.algorithms.rows import choose_positions, group_count, output_rows, row_reader
from quantkit.calibration.data.store import Subset
from quantkit.calibration.runtime.runner import Runner
from quantkit.graph.model import Edges, Model, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.plan import Plan
from quantkit.progress import progress_bar

# Beyond this many weights per channel, a Gram matrix takes too much memory.
WIDEST_LAYER = 6144
# A plain regression on noisy inputs shrinks the weights, which trades noise that later layers would average away
# for an error that they would not. Correlating with the float inputs avoids that, but removes no noise either.
_NOISE_IN_INSTRUMENTS = 0.5


def layer_pairs(source: Subgraph, quantized: Subgraph) -> Iterator[tuple[Layer, Layer]]:
    """Each float layer whose weights were rounded, with its twin."""
    twins, edges = {op.key: op for op in quantized.ops}, Edges(quantized)
    for op in source.ops:
        layer = layer_of(op)
        twin = layer_of(twins[op.key], edges) if layer and op.key in twins else None
        if not layer or not twin or layer.is_lookup or layer.data.data is not None:
            continue
        if layer.weights.is_float and not twin.weights.is_float and op.activation in ACTIVATION_LIMITS:
            yield layer, twin


def fit_in_order(
    model: Model, quantized: Model, plan: Plan, runner: Runner, samples: Subset, effort: Effort, *, weights: bool
) -> None:
    """Changes the quantized model's biases and, if asked, its weights. Both models must be stateless."""
    shared = shared_weights(model)
    for entry, (source, target) in enumerate(zip(model.entry_subgraphs(), quantized.entry_subgraphs(), strict=True)):
        pairs, own = list(layer_pairs(source, target)), samples.of_entry(entry)
        if not pairs or not len(own):
            continue
        floats, integers, edges = Frontier(source, runner, own), Frontier(target, runner, own), Edges(source)
        with progress_bar("Fitting", len(pairs), runner.progress, "layers") as advance, _helper() as helper:
            ahead = helper.submit(_float_rows, pairs[0][0], floats, runner, effort, 0)
            for number, (layer, twin) in enumerate(pairs):
                integers.run_before(twin.op)
                exact = ahead.result()
                if number + 1 < len(pairs):  # The float model need not wait for this layer's fit.
                    ahead = helper.submit(_float_rows, pairs[number + 1][0], floats, runner, effort, number + 1)
                if exact and integers.holds(twin.data):
                    rows = _rows(twin, integers, exact, _reader_kind(layer.op.output, edges))
                    if weights and layer.op not in shared and layer.width <= WIDEST_LAYER:
                        fit_weights(layer, twin, plan.choices[layer.op.key].weights, rows, effort.ridges)
                    correct_bias(twin, rows)
                advance(1)
        floats.close()
        integers.close()


@contextmanager
def _helper() -> Iterator[Executor]:
    thread = ThreadPoolExecutor(1)
    try:
        yield thread
    finally:
        thread.shutdown(wait=False)  # After an error, the runner ends its work.


def _reader_kind(tensor: Tensor, edges: Edges) -> str:
    while (reader := edges.only_consumer(tensor)) and reader.kind == "RESHAPE":
        tensor = reader.output
    return reader.kind if reader else ""


@dataclass(frozen=True)
class _FloatRows:
    """What the float layer read and wrote for one shard, at random positions of each sample."""

    readers: list[Callable[[Array, float], Array]]
    inputs: Array
    outputs: Array


def _float_rows(layer: Layer, floats: Frontier, runner: Runner, effort: Effort, seed: int) -> list[_FloatRows]:
    floats.run_through(layer.op)
    most = -(-effort.row_count(layer, group_count(layer)) // sum(floats.counts))

    def of_shard(shard: int) -> _FloatRows:
        random, readers, inputs, outputs = np.random.default_rng([seed, shard]), [], [], []
        for output, exact in zip(floats.values(layer.op.output, shard), floats.values(layer.data, shard), strict=True):
            positions = choose_positions(output.shape, layer.channels, most, random)
            readers.append(row_reader(layer, exact.shape, output.shape, positions))
            inputs.append(readers[-1](exact, 0))
            outputs.append(output_rows(layer, output, positions))
        return _FloatRows(readers, np.concatenate(inputs, axis=1), np.concatenate(outputs, axis=1))

    return list(runner.map(of_shard, range(len(floats.counts)))) if floats.holds(layer.data) else []


def _rows(twin: Layer, integers: Frontier, exact: list[_FloatRows], reader: str) -> Rows:
    """Adds what the quantized layer reads at the same positions."""
    affine = twin.data.affine
    parts = [
        read(value, affine.zero_point if affine else 0)
        for shard, rows in enumerate(exact)
        for read, value in zip(rows.readers, integers.values(twin.data, shard), strict=True)
    ]
    inputs = np.concatenate(parts, axis=1)
    inputs = affine.dequantize(inputs) if affine else inputs
    instruments = np.concatenate([rows.inputs for rows in exact], axis=1)
    instruments += np.float32(_NOISE_IN_INSTRUMENTS) * (inputs - instruments)
    return Rows(inputs, np.concatenate([rows.outputs for rows in exact], axis=1), instruments, reader)
