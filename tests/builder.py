"""Tiny models made in memory, and a way to run them that shares no code with quantkit's workers."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.exporter import model_bytes
from quantkit.graph.importer import import_model
from quantkit.graph.model import Model, Signature, Tensor, reachable
from quantkit.graph.source import open_source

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

    def graph(self, *outputs):
        return self.subgraph(self.inputs, outputs)

    def build(self, *outputs, signature="serving_default"):
        return serialize({signature: self.graph(*outputs)})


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


def interpreter(content, xnnpack=True):
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runtime = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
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


def run(content, *inputs, xnnpack=True):
    """For each output, its values over samples given on each input's first axis. State carries over."""
    runtime = interpreter(content, xnnpack)
    rows = [call(runtime, *sample) for sample in zip(*inputs, strict=True)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def sqnr(expected, actual):
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-30))


def worst_sqnr(float_model, quantized, *inputs, xnnpack=True):
    pairs = zip(run(float_model, *inputs), run(quantized, *inputs, xnnpack=xnnpack), strict=True)
    return min(sqnr(expected, actual) for expected, actual in pairs)
