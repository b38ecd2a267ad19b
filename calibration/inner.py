"""Adds ops that compute the values that a fused op keeps to itself."""

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Op, Tensor
from quantkit.ops import recurrent
from quantkit.ops.recurrent import inner_key
from quantkit.ops.table import SOFTMAX_PEAK

# The runtime's own value.
_LAYER_NORM_EPSILON = 1e-8
_STATES = (recurrent.OUTPUT_STATE, recurrent.CELL_STATE)


def expose_inner_values(model: Model) -> set[str]:
    """Change the model in place, and return the keys of the new tensors."""
    keys: set[str] = set()
    for subgraph in list(model.subgraphs):
        build = Builder(f"{subgraph.key}/inner")
        for op in subgraph.ops:
            inner: dict[str, Tensor] = {}
            is_plain_lstm = op.kind == recurrent.LSTM and op.activation == codes.TANH
            if is_plain_lstm and recurrent.has_float_constants(op) and all(t.is_float for t in op.operands):
                inner = _shadow_lstm(op, build, model)  # Before the op, which overwrites its state.
            build.ops.append(op)
            if op.kind == "SOFTMAX" and op.input(0).is_float:
                inner = {SOFTMAX_PEAK: build("REDUCE_MAX", op.input(0), [-1], shape=op.input(0).shape[:-1])}
            elif op.kind == recurrent.SVDF and op.output.is_float:
                state = op.input(recurrent.SVDF_STATE)
                # Reading the output too keeps a delegate from moving this ahead of the op.
                after = build("MUL", build("REDUCE_MAX", op.output, [0, 1]), 0.0)
                inner = {"state": build("ADD", state, after, shape=state.shape)}
            for name, tensor in inner.items():
                tensor.key = inner_key(op.output.key, name)
                keys.add(tensor.key)
        subgraph.ops = build.ops
    return keys


def _shadow_lstm(lstm: Op, outer: Builder, model: Model) -> dict[str, Tensor]:
    """A loop that repeats the LSTM's arithmetic, since only its last cell value can be seen from outside."""
    frames = lstm.input(0) if lstm.options.get("timeMajor") else outer("TRANSPOSE", lstm.input(0), [1, 0, 2])
    length = outer("GATHER", outer("SHAPE", frames, dtype="int32", outType=2), 0, dtype="int32")
    # Adding zero copies each state, which the LSTM is about to overwrite.
    states = [outer("ADD", state, 0.0, shape=state.shape) for state in map(lstm.input, _STATES)]
    start = [outer.constant(0), length, frames, *states]

    condition = Builder(f"{lstm.key}/condition")
    slots = [condition.tensor(tensor.shape, tensor.dtype) for tensor in start]
    test = condition.subgraph(slots, [condition("LESS", *slots[:2], dtype="bool")])

    body = Builder(f"{lstm.key}/body")
    slots = [body.tensor(tensor.shape, tensor.dtype) for tensor in start]
    step, length, frames, output, cell = slots
    inner = _lstm_step(lstm, body, body("GATHER", frames, step), output, cell)
    results = [body("ADD", step, 1, dtype="int32"), length, frames, inner.pop("output"), inner["cell"]]
    loop = body.subgraph(slots, results)

    model.subgraphs += [test, loop]
    ends = [outer.tensor(tensor.shape, tensor.dtype) for tensor in start]
    outer.op("WHILE", start, ends, condSubgraphIndex=test, bodySubgraphIndex=loop)
    return inner


def _lstm_step(lstm: Op, build: Builder, frame: Tensor, output: Tensor, cell: Tensor) -> dict[str, Tensor]:
    """One time step. Returns the new output and cell, the hidden value, and the sum of each gate that is normalized."""
    inner: dict[str, Tensor] = {}
    shape = cell.shape

    def constant(slot: int | None) -> object:
        return tensor.values if (tensor := lstm.optional(slot)) else None

    def clipped(value: Tensor, limit: float) -> Tensor:
        return build("MAXIMUM", build("MINIMUM", value, limit), -limit, shape=value.shape) if limit > 0 else value

    def gate(number: int, peeped: Tensor) -> Tensor:
        from_input = build("FULLY_CONNECTED", frame, constant(recurrent.INPUT_WEIGHTS[number]), None)
        from_state = build("FULLY_CONNECTED", output, constant(recurrent.RECURRENT_WEIGHTS[number]), None)
        total = build("ADD", from_input, from_state, shape=shape)
        if (peephole := constant(recurrent.PEEPHOLES[number])) is not None:
            total = build("ADD", total, build("MUL", peeped, peephole), shape=shape)
        if (gain := constant(recurrent.LAYER_NORMS[number])) is not None:
            inner[f"gate{number}"] = total
            centred = build("SUB", total, build("MEAN", total, [1], keepDims=True))
            variance = build("MEAN", build("MUL", centred, centred), [1], keepDims=True)
            inverse_spread = build("RSQRT", build("ADD", variance, _LAYER_NORM_EPSILON))
            total = build("MUL", build("MUL", centred, inverse_spread), gain)
        biased = build("ADD", total, constant(recurrent.GATE_BIASES[number]))
        return build("TANH" if number == 2 else "LOGISTIC", biased)

    forget = gate(1, cell)
    admit = gate(0, cell) if lstm.optional(recurrent.INPUT_WEIGHTS[0]) else build("SUB", np.float32(1), forget)
    updated = build("ADD", build("MUL", forget, cell), build("MUL", admit, gate(2, cell)), shape=shape)
    inner["cell"] = clipped(updated, lstm.options.get("cellClip", 0.0))
    inner["output"] = inner["hidden"] = build("MUL", gate(3, inner["cell"]), build("TANH", inner["cell"]), shape=shape)
    if (projection := constant(recurrent.PROJECTION)) is not None:
        bias = constant(recurrent.PROJECTION_BIAS)
        projected = build("FULLY_CONNECTED", inner["hidden"], projection, bias, shape=output.shape)
        inner["output"] = clipped(projected, lstm.options.get("projClip", 0.0))
    return inner
