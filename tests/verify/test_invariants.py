"""Each fault that a runtime would accept in silence is caught in the graph."""

from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.errors import InternalError
from quantkit.graph.model import Quantization
from quantkit.rewrite import weights
from quantkit.verify.invariants import breaches
from tests.builder import Net, load, normal, quantized
from tests.formats.flat import flat, repacked


def network():
    net = Net()
    net.initialize(memory=np.zeros((1, 8), np.float32))
    total = net("ADD", net.dense(net.input([1, 8]), 8), net.read("memory", [1, 8]))
    net.assign("memory", net("TANH", total))
    (looped,) = net.loop(2, [total], lambda body, value: [body("MUL", value, 0.5)])
    return net.build(net("RESHAPE", looped, [8], shape=[8]))


@pytest.fixture(scope="module")
def content():
    return quantized(network(), normal(16, 8), integer_only=True)


def scaled(tensor, factor):
    tensor.quantization = replace(tensor.quantization, scales=tensor.quantization.scales * np.float32(factor))


def shifted(tensor):
    tensor.quantization = Quantization(tensor.quantization.scales, tensor.quantization.zero_points + 1)


FAULTS = {
    "not a positive number": ("ADD", lambda op: scaled(op.output, 0)),
    "too fine for its inputs": ("ADD", lambda op: scaled(op.output, 1e-6)),
    "mixes float inputs": ("ADD", lambda op: setattr(op.input(0), "dtype", "float32")),
    "fixed output scale": ("TANH", lambda op: scaled(op.output, 2)),
    "one scale for its inputs and outputs": ("RESHAPE", lambda op: scaled(op.output, 2)),
    "across its boundary": ("MUL", lambda op: scaled(op.input(0), 2)),
    "accesses of variable": ("READ_VARIABLE", lambda op: scaled(op.output, 2)),
    "not symmetric": ("FULLY_CONNECTED", lambda op: shifted(op.input(1))),
    "not the product": ("FULLY_CONNECTED", lambda op: scaled(op.input(2), 2)),
    "overflow": ("FULLY_CONNECTED", lambda op: setattr(op.input(2), "data", np.full(8, 2**31 - 1, np.int32))),
    "XNNPACK refuses": ("FULLY_CONNECTED", lambda op: scaled(op.output, 1e-6)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_found(message, content):
    model, (kind, damage) = load(content), FAULTS[message]
    keys = [op.key for op in model.ops()]
    assert not list(breaches(model, keys))
    damage(next(op for op in model.ops() if op.kind == kind))
    assert any(message in breach for breach in breaches(model, keys))


def test_a_faulty_rewrite_gives_no_model(monkeypatch):
    monkeypatch.setattr(weights.arithmetic, "quantize_bias", lambda bias, *_: np.full(bias.shape, 2**31 - 1, np.int32))
    with pytest.raises(quantkit.QuantkitError, match=r"nothing was written.*overflow"):
        quantized(network(), normal(16, 8))


def test_a_pass_that_trips_over_an_invalid_model_blames_the_model():
    net = Net()
    model = flat(net.build(net("BATCH_MATMUL", net.input([1, 8]), net.normal(8, 8), shape=[1, 8])))
    model.subgraphs[0].operators[0].inputs = [0]
    for verb in (quantkit.inspect, lambda content: quantkit.quantize(content, normal(4, 8))):
        with pytest.raises(quantkit.QuantkitError, match=r"(?s)not a valid model.*cannot run"):
            verb(repacked(model))


def test_a_pass_that_trips_over_a_valid_model_blames_quantkit(monkeypatch):
    monkeypatch.setattr("quantkit.passes.PASSES", [lambda model, settings: model.subgraphs[99]])
    with pytest.raises(InternalError, match=r"fault of its own: IndexError.*test_invariants.py, line") as raised:
        quantized(network(), normal(4, 8))
    assert isinstance(raised.value.__cause__, IndexError)


def test_a_model_that_fails_only_on_made_up_inputs_is_not_called_invalid(monkeypatch):
    net = Net()
    place = net("SUB", net.input([1], dtype="int32"), 1, shape=[1], dtype="int32")  # Its ids count from 1.
    model = net.build(net.dense(net("GATHER", net.normal(5, 8), place, shape=[1, 8]), 4))
    monkeypatch.setattr("quantkit.passes.PASSES", [lambda model, settings: model.subgraphs[99]])
    with pytest.raises(InternalError, match="fault of its own"):
        quantized(model, np.ones((4, 1), np.int32))
