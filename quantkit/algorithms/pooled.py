"""Compensated rounding from the float model's own activations.

It serves the layers that cannot be fitted in order: those in loops or stateful models, whose inputs depend on
their own outputs, and those that share weights, whose rows are pooled.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from quantkit.algorithms.channel_flow import shared_weights
from quantkit.algorithms.effort import Effort
from quantkit.algorithms.layer_fit import Rows, fit_weights
from quantkit.algorithms.rows import choose_positions, group_count, row_reader
from quantkit.algorithms.sequential import WIDEST_LAYER, layer_pairs
from quantkit.calibration.data.store import Subset
from quantkit.graph.model import Model, Tensor
from quantkit.job import Job
from quantkit.kernels import Array
from quantkit.kernels.weights import as_rows
from quantkit.observe.taps import tapped_program
from quantkit.ops.layers import Layer
from quantkit.plan.plan import Plan
from quantkit.rewrite.weights import bias_of, set_bias, visible_bias

Pair = tuple[Layer, Layer]


def pooled_layers(model: Model, quantized: Model, in_order: bool) -> list[list[Pair]]:
    """The layers for this method, grouped by the weights that they share."""
    shared, entries = shared_weights(model), model.entry_subgraphs()
    users: dict[int, list[Pair]] = defaultdict(list)
    for source, target in zip(model.subgraphs, quantized.subgraphs, strict=True):
        for layer, twin in layer_pairs(source, target):
            if not in_order or source not in entries or layer.op in shared:
                users[layer.weights.values.__array_interface__["data"][0]].append((layer, twin))

    def usable(pairs: list[Pair]) -> bool:
        first, twin = pairs[0]
        same_bytes = all(np.array_equal(other.weights.values, twin.weights.values) for _, other in pairs)
        alike = all(
            (layer.op.kind, layer.weights.shape, group_count(layer))
            == (first.op.kind, first.weights.shape, group_count(first))
            for layer, _ in pairs
        )
        # Tied embeddings: a lookup reads these weights too, and would need a copy of its own.
        all_users = first.op not in shared or len(pairs) > 1
        fixed = all(-1 not in (layer.data.shape_signature or ())[1:] for layer, _ in pairs)
        return same_bytes and alike and all_users and fixed and first.width <= WIDEST_LAYER

    return list(filter(usable, users.values()))


def round_pooled(job: Job, model: Model, plan: Plan, groups: list[list[Pair]], samples: Subset, effort: Effort) -> None:
    readers: dict[str, list[tuple[int, Layer]]] = defaultdict(list)
    for number, pairs in enumerate(groups):
        for layer, _ in pairs:
            readers[layer.data.key].append((number, layer))
    random = np.random.default_rng(job.recipe.seed)
    found: list[list[Array]] = [[] for _ in groups]
    for runs_by_key in _activations(job, model, set(readers), samples):
        for key, runs in runs_by_key.items():
            for number, layer in readers[key]:
                most = -(-effort.row_count(layer, group_count(layer)) // (len(samples) * len(groups[number])))
                shape = (len(runs) * layer.op.output.shape[0], *layer.op.output.shape[1:])
                positions = choose_positions(shape, layer.channels, most, random)
                value = runs.reshape(-1, *layer.data.shape[1:])
                found[number].append(row_reader(layer, value.shape, shape, positions)(value, 0))
    for pairs, parts in zip(groups, found, strict=True):
        if parts:
            _fit(pairs, plan, np.concatenate(parts, axis=1))


def _activations(job: Job, model: Model, keys: set[str], samples: Subset) -> Iterator[dict[str, Array]]:
    """For each sample, a row for every time that each tensor was computed."""

    def whole(tensor: Tensor, nested: bool) -> int:
        return tensor.size

    program = tapped_program(model, keys, whole, job.runner, "the float model", job.recipe.feedback)
    for sample, (calls,) in job.runner.predict([program], samples):
        runs: dict[str, Array] = {}
        for tap in program.entries[sample.entry].taps:
            assert tap.values is not None
            table = np.concatenate([outputs[tap.values].reshape(-1, sum(tap.widths)) for outputs in calls])
            table = table[np.isfinite(table).all(axis=1)]
            if len(table):
                runs |= zip(tap.keys, np.split(table, np.cumsum(tap.widths)[:-1], axis=1), strict=True)
        yield runs


def _fit(pairs: list[Pair], plan: Plan, inputs: Array) -> None:
    layer, twin = pairs[0]
    rows = as_rows(layer.weights.values, layer.spec.axis)
    biases = [visible_bias(other, rows, bias_of(source)) for source, other in pairs]
    fit_weights(layer, twin, plan.choices[layer.op.key].weights, Rows(inputs), ())
    change = bias_of(twin) - biases[0]
    for (_, other), bias in zip(pairs[1:], biases[1:], strict=True):
        other.weights.data, other.weights.quantization = twin.weights.data, twin.weights.quantization
        set_bias(other, bias + change)
