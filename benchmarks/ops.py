"""For ops that XNNPACK does not take in int8: is the op faster in float, two casts included?

Each op sits between two int8 convolutions. The two models take turns and are timed in CPU time, so other work on the
machine slows both alike. `FASTER_IN_FLOAT` in the op table lists the ops that pass the threshold on every run.
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter

import quantkit
from benchmarks.models import Middle, convolutions, normal
from quantkit.cli.terminal import show_table
from quantkit.graph.build import Builder
from quantkit.graph.model import Tensor
from quantkit.kernels import Array
from quantkit.ops.table import CLAMPS, FASTER_IN_FLOAT

# The int8 model must take this many times as long. A smaller gain may not hold on another processor, and is not worth
# a model that is no longer all integer.
THRESHOLD = 2.0
_TURNS = 25
_CALLS_IN_A_TURN = 8

_POOL = {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 3}
_UNARY = ("ABS", "EXP", "GELU", "HARD_SWISH", "L2_NORMALIZATION", "LOG", "LOG_SOFTMAX", "RSQRT", "SQRT", *CLAMPS)
_BINARY = ("BATCH_MATMUL", "DIV", "SQUARED_DIFFERENCE")
_OPTIONS: dict[str, dict[str, Any]] = {"AVERAGE_POOL_2D": _POOL, "SOFTMAX": {"beta": 1.0}}


def _between(kind: str) -> Middle:
    def add(build: Builder, x: Tensor) -> Tensor:
        # Most of these ops need positive inputs, but a clamp that has nothing to cut off would be removed.
        shifted = build("ADD", x, 1.0 if kind in CLAMPS else 8.0, shape=x.shape)
        operands: list[Tensor | Array] = [shifted] * (2 if kind in _BINARY else 1)
        if kind == "PRELU":
            operands.append(normal(1, 1, 32, scale=0.1))
        result = build(kind, *operands, shape=x.shape, **_OPTIONS.get(kind, {}))
        # A second reader keeps a clamp from turning into mere saturation.
        return build("ADD", result, shifted, shape=x.shape)

    return add


def _loaded(model: Path, samples: Array, kind: str, precision: str) -> Any:
    """An interpreter of the model in int8, but for this op, ready to be invoked."""
    rules = (quantkit.Rule(precision="int8"), quantkit.Rule(op=kind, precision=precision))
    # Under the int8 scheme, some of these ops would be rewritten into others.
    recipe = quantkit.Recipe(scheme="int16", effort="fast", rules=rules)
    content = quantkit.quantize(model, samples, recipe=recipe, jobs=1).to_bytes()
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], samples[:1])
    interpreter.invoke()
    return interpreter


def _cpu_seconds(interpreter: Any) -> float:
    start = time.thread_time()
    for _ in range(_CALLS_IN_A_TURN):
        interpreter.invoke()
    return time.thread_time() - start


def slowdown(kind: str, folder: Path) -> float:
    """The model's time with the op in int8, over its time with the op in float: the median of several turns."""
    samples = normal(4, 32, 32, 32)
    model = convolutions(folder / "model.tflite", _between(kind), 2, 1)
    in_int8 = _loaded(model, samples, kind, "int8")
    in_float = _loaded(model, samples, kind, "float")
    return statistics.median(_cpu_seconds(in_int8) / _cpu_seconds(in_float) for _ in range(_TURNS))


def main() -> None:
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for kind in sorted([*_UNARY, *_BINARY, *_OPTIONS, "PRELU"]):
            ratio = slowdown(kind, Path(folder))
            rows.append((kind, f"{ratio:.1f}", "yes" * (ratio >= THRESHOLD), "yes" * (kind in FASTER_IN_FLOAT)))
    show_table(("Op", "int8 time / float time", f"At least {THRESHOLD:g}", "Listed"), rows, numeric=[1])


if __name__ == "__main__":
    main()
