"""For ops that XNNPACK does not take in int8: is the op faster in float, two casts included?"""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import quantkit
from benchmarks.models import Middle, convolutions, normal
from quantkit.cli.terminal import show_table
from quantkit.graph.build import Builder
from quantkit.graph.model import Tensor

_POOL = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
_UNARY = ("ABS", "EXP", "GELU", "L2_NORMALIZATION", "LOG", "LOG_SOFTMAX", "RSQRT", "SQRT")
_BINARY = ("BATCH_MATMUL", "DIV", "SQUARED_DIFFERENCE")
_OPTIONS: dict[str, dict[str, Any]] = {"AVERAGE_POOL_2D": _POOL, "SOFTMAX": {"beta": 1.0}}


def _between(kind: str) -> Middle:
    def add(build: Builder, x: Tensor) -> Tensor:
        positive = build("ADD", x, 8.0, shape=x.shape)
        other = [positive] if kind in _BINARY else [normal(32, 32, 32, scale=0.1)] if kind == "PRELU" else []
        result = build(kind, positive, *other, shape=x.shape, **_OPTIONS.get(kind, {}))
        # A second reader keeps a clamp from turning into mere saturation.
        return build("ADD", result, positive, shape=x.shape)

    return add


def main() -> None:
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    samples, rows = normal(4, 32, 32, 32), []
    with tempfile.TemporaryDirectory() as folder:
        for kind in sorted([*_UNARY, *_BINARY, *_OPTIONS, "PRELU", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"]):
            model = convolutions(Path(folder, "model.tflite"), _between(kind), 2, 1)
            recipes = (
                quantkit.Recipe(rules=(quantkit.Rule(precision="int8"), quantkit.Rule(op=kind, precision=precision)))
                for precision in ("float", "int8")
            )
            in_float, in_int8 = (quantkit.quantize(model, samples, effort="fast", recipe=each) for each in recipes)
            timed = quantkit.compare(in_float.to_bytes(), in_int8, samples)
            rows.append((kind, f"{timed.quantized_latency_ms / timed.float_latency_ms:.1f}"))
    show_table(("Op", "Model's time with it in int8, over with it in float"), rows, numeric=[1])


if __name__ == "__main__":
    main()
