"""Tiny models made in memory, and a way to run them that shares no code with quantkit's workers."""

from dataclasses import replace
from unittest import mock

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import quantkit
from quantkit.calibration.statistics import Observed, merge_into
from quantkit.formats.exporter import model_bytes
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Signature, Tensor, reachable
from quantkit.tasks import direct

CASTS = ("QUANTIZE", "DEQUANTIZE")


class Net(Builder):
    """A subgraph under construction: `net("ADD", x, 1.0)` adds an op and returns its output."""

    def __init__(self, name="main", seed=0):
        super().__init__(name)
        self.inputs = []
        self.random = np.random.default_rng(seed)

    def input(self, shape, name=None, dtype="float32"):
        """-1 in the shape makes an axis dynamic."""
        tensor = self.tensor([abs(size) for size in shape], dtype)
        tensor.name = name or f"x{len(self.inputs)}"
        tensor.shape_signature = tuple(shape) if -1 in shape else None
        self.inputs.append(tensor)
        return tensor

    def __call__(self, kind, *inputs, shape=None, dtype="float32", name=None, **options):
        """With no shape given, the output has that of the largest float input."""
        if shape is None:
            shapes = [item.shape for item in inputs if isinstance(item, Tensor) and item.dtype == dtype]
            shape = max(shapes, key=lambda shape: (np.prod(shape), len(shape)), default=())
        result = super().__call__(kind, *inputs, shape=shape, dtype=dtype, **options)
        result.name = name or result.name
        return result

    def normal(self, *shape, scale=1.0):
        return (self.random.normal(size=shape) * scale).astype(np.float32)

    def dense(self, x, width=None, activation=0, weights=None, bias=None, name=None):
        weights = self.normal(width, x.shape[-1], scale=x.shape[-1] ** -0.5) if weights is None else weights
        bias = self.normal(weights.shape[0], scale=0.1) if bias is None else bias
        options = {"fusedActivationFunction": activation, "keepNumDims": len(x.shape) > 2}
        return self("FULLY_CONNECTED", x, weights, bias, shape=(*x.shape[:-1], weights.shape[0]), name=name, **options)

    def conv(self, x, width=None, size=3, activation=0, stride=1, weights=None, bias=None, name=None):
        if weights is None:
            weights = self.normal(width, size, size, x.shape[-1], scale=(size * size * x.shape[-1]) ** -0.5)
        return self._windowed("CONV_2D", x, weights, bias, weights.shape[0], activation, stride, name)

    def depthwise(self, x, size=3, activation=0, stride=1, weights=None, bias=None, name=None):
        weights = self.normal(1, size, size, x.shape[-1], scale=1 / size) if weights is None else weights
        width = weights.shape[-1]
        extra = {"depthMultiplier": width // x.shape[-1]}
        return self._windowed("DEPTHWISE_CONV_2D", x, weights, bias, width, activation, stride, name, **extra)

    def _windowed(self, kind, x, weights, bias, width, activation, stride, name, **options):
        bias = self.normal(width, scale=0.1) if bias is None else bias
        shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), width)
        options |= {"padding": codes.SAME, "strideH": stride, "strideW": stride, "fusedActivationFunction": activation}
        return self(kind, x, weights, bias, shape=shape, name=name, **options)

    def handle(self, variable):
        return self("VAR_HANDLE", dtype="resource", shape=(), container=b"", sharedName=variable.encode())

    def read(self, variable, shape):
        """A variable is given by its name or its handle."""
        return self("READ_VARIABLE", variable if isinstance(variable, Tensor) else self.handle(variable), shape=shape)

    def assign(self, variable, value):
        self.op("ASSIGN_VARIABLE", [variable if isinstance(variable, Tensor) else self.handle(variable), value], [])

    def initialize(self, graph=None, **values):
        """Give variables their first values. Returns the initializer, which another signature can be given."""
        if graph is None:
            inner = Net(f"{self._key()}/initializer")
            for variable, value in values.items():
                inner.assign(variable, value)
            graph = inner.graph()
        self.op("CALL_ONCE", [], [], initSubgraphIndex=graph)
        return graph

    def function(self, like, build):
        """A subgraph from `build(net, *inputs)`, which returns a list."""
        inner = Net(self._key(), self.random.integers(2**31))
        return inner.graph(*build(inner, *(inner.input(t.shape, inner._key(), t.dtype) for t in like)))

    def loop(self, count, start, body):
        """Apply `body(net, *values)` to the values `count` times."""
        start = [self.constant(0), *start]
        test = self.function(start, lambda net, step, *_: [net("LESS", step, count, dtype="bool")])
        turn = self.function(start, lambda net, step, *rest: [net("ADD", step, 1, dtype="int32"), *body(net, *rest)])
        ends = [self.tensor(tensor.shape, tensor.dtype) for tensor in start]
        return self.op("WHILE", start, ends, condSubgraphIndex=test, bodySubgraphIndex=turn).outputs[1:]

    def branch(self, condition, operands, then, otherwise):
        first, second = (self.function(operands, build) for build in (then, otherwise))
        ends = [self.tensor(tensor.shape, tensor.dtype) for tensor in first.outputs]
        return self.op("IF", [condition, *operands], ends, thenSubgraphIndex=first, elseSubgraphIndex=second).outputs

    def state(self, *shape):
        tensor = self.tensor(shape)
        tensor.is_variable = True
        return tensor

    def lstm(self, x, cells, *, cifg=False, peephole=False, projection=0, norm=False, time_major=False, **options):
        width, size, batch = x.shape[2], projection or cells, x.shape[1 if time_major else 0]

        def gates(make, present=True):
            return [make() if present and (gate or not cifg) else None for gate in range(4)]

        peepholes = gates(lambda: self.normal(cells, scale=0.3), peephole)
        inputs = [
            x,
            *gates(lambda: self.normal(cells, width, scale=width**-0.5)),
            *gates(lambda: self.normal(cells, size, scale=0.5 * size**-0.5)),
            *peepholes[:2],
            peepholes[3],
            *gates(lambda: self.normal(cells, scale=0.2)),
            *(
                [self.normal(size, cells, scale=cells**-0.5), self.normal(size, scale=0.1)]
                if projection
                else [None] * 2
            ),
            self.state(batch, size),
            self.state(batch, cells),
            *gates(lambda: 1 + self.normal(cells, scale=0.1), norm),
        ]
        options = {"fusedActivationFunction": codes.TANH, "timeMajor": time_major, **options}
        return self("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, shape=(*x.shape[:2], size), **options)

    def graph(self, *outputs):
        return self.subgraph(self.inputs, outputs)

    def build(self, *outputs, signature="serving_default"):
        return serialize({signature: self.graph(*outputs)})


def reshape(net, x, *shape):
    return net("RESHAPE", x, list(shape), shape=shape)


def join(net, axis, *parts, name=None):
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return net("CONCATENATION", *parts, axis=axis, shape=shape, name=name)


def permute(net, x, *order):
    return net("TRANSPOSE", x, list(order), shape=[x.shape[axis] for axis in order])


def take(net, x, axis, start, stop=None, step=1):
    """A slice along one axis."""
    shape = list(x.shape)
    shape[axis] = len(range(shape[axis])[start:stop:step])
    return net.slice(x, net.tensor(shape), axis, start, step).output


def assemble(entries):
    """A model from subgraphs by signature name; None for no signature."""
    signatures = [
        Signature(
            name, graph, *({t.name: place for place, t in enumerate(side)} for side in (graph.inputs, graph.outputs))
        )
        for name, graph in entries.items()
        if name is not None
    ]
    return Model(reachable(list(entries.values())), signatures)


def serialize(entries):
    return model_bytes(assemble(entries))


def load(content):
    return import_model(open_source(content))


def kinds(content):
    return [op.type for op in load(content).ops()]


def float_ops(content):
    """The ops other than casts that touch a float tensor."""
    return [op.type for op in load(content).ops() if op.kind not in CASTS and (op.float_inputs() or op.float_outputs())]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def interpreter(content, xnnpack=True, shapes=()):
    """With `shapes`, the inputs are resized as an application would, whatever the file declares."""
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runtime = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
    for port, shape in zip(runtime.get_input_details(), shapes, strict=False):
        runtime.resize_tensor_input(port["index"], shape)
    runtime.allocate_tensors()
    return runtime


def call(runtime, *values):
    """One call on real values, which lack the batch axis or have it."""
    for port, value in zip(runtime.get_input_details(), values, strict=True):
        scale, zero = port["quantization"]
        if scale:
            limits = np.iinfo(port["dtype"])
            value = np.clip(np.rint(value / scale) + zero, limits.min, limits.max)
        runtime.set_tensor(port["index"], np.asarray(value, port["dtype"]).reshape(port["shape"]))
    runtime.invoke()
    outputs = []
    for port in runtime.get_output_details():
        value, (scale, zero) = runtime.get_tensor(port["index"]), port["quantization"]
        outputs.append((value.astype(np.float32) - zero) * np.float32(scale) if scale else value)
    return outputs


def run(content, *inputs, xnnpack=True, resize=False):
    """For each output, its values over samples given on each input's first axis. State carries over.

    With `resize`, each sample has a batch axis, and the inputs are resized to its shape.
    """
    runtime = interpreter(content, xnnpack, [values.shape[1:] for values in inputs] if resize else ())
    rows = [call(runtime, *sample) for sample in zip(*inputs, strict=True)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def sqnr(expected, actual):
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-30))


def worst_sqnr(float_model, quantized, *inputs, xnnpack=True, resize=False):
    wanted = run(float_model, *inputs, resize=resize)
    pairs = list(zip(wanted, run(quantized, *inputs, xnnpack=xnnpack, resize=resize), strict=True))
    assert not resize or all(expected.shape == actual.shape for expected, actual in pairs)
    return min(sqnr(expected, actual) for expected, actual in pairs)


def quantized(model, *inputs, **options):
    """The bytes of a quick quantization, on samples given for each input in order."""
    return quantization(model, *inputs, **options).to_bytes()


def quantization(model, *inputs, **options):
    graph = load(model).subgraphs[0]
    data = {tensor.name: values for tensor, values in zip(graph.inputs, inputs, strict=False)}
    with ranges_from_every_sample():
        return quantkit.quantize(model, data or None, **{"effort": "fast", "jobs": 1, **options})


def ranges_from_every_sample():
    """A test of rounding runs on its few calibration samples. Those that are set aside would clip, and hide that."""
    calibrate = direct._calibrate

    def with_those_set_aside(calibrator, store, samples, count, effort):
        everything = list(samples)
        calibrate(calibrator, store, everything, count, effort)
        for key, seen in calibrator.statistics(everything).items():
            merge_into(calibrator.observed, key, Observed(seen.range))
            calibrator.observed[key] = replace(calibrator.observed[key], held_channels=seen.channels)

    return mock.patch.object(direct, "_calibrate", with_those_set_aside)


def tracking(float_model, content, *inputs, resize=False):
    """The worst output's SQNR, with and without XNNPACK."""
    return min(worst_sqnr(float_model, content, *inputs, xnnpack=on, resize=resize) for on in (True, False))
