"""Turns a layer's input as the model runs, where no weight before it can hold the rotation.

That is so after a gate, and all along a stream to which norms' results are added, as in Gemma 3. A small dense layer
multiplies each group of neighbouring channels by a Hadamard matrix, and the layers that follow hold its inverse.
"""

from collections.abc import Container
from functools import partial

import numpy as np

from quantkit.algorithms.rotation.reweighting import Reweighting
from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Model, Op, Signature, Tensor
from quantkit.graph.rewriting import Rewrite, apply_rules, rule
from quantkit.kernels import Array
from quantkit.kernels.hadamard import random_rotation
from quantkit.ops.layers import layer_of

# A larger group spreads a loud channel further, and costs as many multiplications for each channel.
_MAX_GROUP = 64
_MIN_GROUP = 16
# Kernels take no more axes than four, and the groups are one more.
_MAX_RANK = 3


def with_inputs_turned(model: Model, step: Signature, turned: Container[str], seed: int) -> tuple[Model, list[str]]:
    """A copy that computes the same function, and the keys of its new layers. `turned` are weights that need none."""
    changes = Reweighting(model, step.subgraph.ops)
    rotations: dict[int, Array] = {}
    for layer in filter(None, (layer_of(op) for op in step.subgraph.ops if op.kind == "FULLY_CONNECTED")):
        size = _group_size(layer.width)
        has_rows = layer.data.shape[-1] == layer.width and len(layer.data.shape) <= _MAX_RANK
        if size >= _MIN_GROUP and has_rows and layer.weights.key not in turned and changes.can_change(layer.weights):
            rotation = rotations.setdefault(size, random_rotation(size, np.random.default_rng(seed)).astype(np.float32))
            changes.change(layer.weights, partial(_groups_turned, rotation))
    added = []

    @rule("FULLY_CONNECTED", scope="turned", when=lambda op: changes.is_changed(op.input(1)))
    def turned_input(op: Op, build: Rewrite) -> None:
        data = op.input(0)
        if data not in build.shared:
            build.shared[data] = _turn(op, rotations[_group_size(op.input(1).shape[1])], build)
            added.append(build.ops[1].key)
        build.changed(inputs=[build.shared[data], *op.inputs[1:]])

    result = changes.apply()
    apply_rules(result, [turned_input])
    return result, added


def _group_size(width: int) -> int:
    return min(width & -width, _MAX_GROUP)


def _groups_turned(rotation: Array, weights: Array) -> Array:
    return (weights.reshape(-1, len(rotation)) @ rotation).reshape(weights.shape)


def _turn(op: Op, rotation: Array, build: Rewrite) -> Tensor:
    data = op.input(0)
    groups = (data.shape[-1] // len(rotation), len(rotation))
    signature = data.shape_signature and (*data.shape_signature[:-1], *groups)
    grouped = data.derive(f"{op.key}/groups", shape=(*data.shape[:-1], *groups), shape_signature=signature)
    mixed = grouped.derive("turned")
    result = data.derive(f"{op.key}/turned")
    weights = Tensor(f"{op.key}/hadamard", "hadamard", FLOAT, rotation.shape, data=np.ascontiguousarray(rotation.T))
    build.op("RESHAPE", [data, grouped.dimensions], [grouped])
    build.add(new_op(f"{op.key}/turn", "FULLY_CONNECTED", [grouped, weights, None], [mixed], keepNumDims=True))
    build.op("RESHAPE", [mixed, result.dimensions], [result])
    return result
