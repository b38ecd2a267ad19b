"""The self-test in a C header. Its functions are inline and hold their data, so they take no flash unless called."""

import math
import textwrap
from dataclasses import dataclass

import numpy as np

from quantkit.formats.c_inputs import Pattern, fill_statement, level_function
from quantkit.formats.c_resolver import c_string
from quantkit.kernels import Array

# More values than this cost flash and show little more, since a fault in any layer changes most of them.
_MAX_VALUES = 1024
_ORIGINS = {
    "micro": "The expected outputs are those of Micro's reference kernels.",
    "litert": "The expected outputs are LiteRT's, since Micro was NOT RUN. Do not ask for `exact`.",
}
_SELF_TEST = """\
/* The self-test. Its input is generated, and is none of the samples.
   {origin} */
#define {upper}_HAS_SELF_TEST 1
#define {upper}_SELF_TEST_CALLS {calls}

{level_function}
/* Writes one input of one call. */
static inline void {name}_self_test_fill(int call, int input, void* data) {{
  uint32_t i;
{fills}}}

/* After the last call: 1 if the output is wrong, and else 0. With `exact`, any difference is wrong. */
static inline int {name}_self_test_compare(int output, const void* data, int exact) {{
  uint32_t i;
{comparisons}  return 0;
}}

#ifdef __cplusplus
extern "C++" {{
/* Pass a new tflite::MicroInterpreter, after AllocateTensors. Returns 0 if it passes, -1 if it has other tensors or
   Invoke fails, and otherwise how many outputs are wrong. A model with state is left in the state of the test. */
template <typename Interpreter>
int {name}_self_test(Interpreter& interpreter, bool exact = false) {{
{guards}  for (int call = 0; call < {upper}_SELF_TEST_CALLS; ++call) {{
    for (int input = 0; input < {upper}_INPUT_COUNT; ++input)
      {name}_self_test_fill(call, input, interpreter.input(input)->data.data);
    if (interpreter.Invoke()) return -1;
  }}
  int wrong = 0;
  for (int output = 0; output < {upper}_OUTPUT_COUNT; ++output)
    wrong += {name}_self_test_compare(output, interpreter.output(output)->data.data, exact);
  return wrong;
}}
}}
#endif
"""
_COMPARISON = """\
  if (output == {position}) {{
    static const {c_type} expected[{count}] = {{
{values}
    }};
    {wide} total = 0;
    for (i = 0; i < {count}u; ++i) {{
      const {wide} value = ((const {c_type}*)data)[{index}];
{step}
    }}
    return total > (exact ? 0 : {total});
  }}
"""
# The comparison is negated so that a NaN fails it.
_NUMBER = """\
      const {wide} error = value > expected[i] ? value - expected[i] : expected[i] - value;
      if (!(error <= {each})) return 1;
      total += error;"""
_CHOICE = "      total += value != expected[i];"
_GUARD = "  if (!interpreter.{side}({position}) || interpreter.{side}({position})->bytes != {size}u) return -1;\n"


@dataclass(frozen=True)
class Expectation:
    """What one output must hold after the last call."""

    position: int
    values: Array
    """All of them, flat and as they are stored."""
    each: float | None
    """How far any value may be off, as stored. None for choices, such as classes, which are either right or wrong."""
    total: float
    """The limit on the sum of the errors, or on the count of wrong choices. It shows a small error in many values."""

    def errors(self, values: Array) -> Array:
        """For each value that the C compares."""
        expected, actual = _compared(self.values).astype(np.float64), _compared(values)
        return expected != actual if self.each is None else np.nan_to_num(np.abs(expected - actual), nan=math.inf)

    def excess(self, values: Array) -> float:
        """How many times a limit the error is. Above 1, the C function finds these values wrong."""
        if values.size != self.values.size:
            return math.inf
        errors = self.errors(values)
        if self.each is None:
            return float(errors.sum()) / (self.total + 0.5)
        return max(float(errors.max()) / self.each, float(errors.sum()) / self.total)


@dataclass(frozen=True)
class Vectors:
    """All that goes into the C."""

    runtime: str
    calls: int
    patterns: tuple[Pattern, ...]
    expectations: tuple[Expectation, ...]
    """An output that has none is not compared."""


def _stride(size: int) -> int:
    """It shares no factor with the size, so that the compared values come from every channel."""
    stride = -(-size // _MAX_VALUES)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _compared(values: Array) -> Array:
    return values[np.arange(min(values.size, _MAX_VALUES)) * _stride(values.size) % values.size]


def self_test_section(name: str, vectors: Vectors | str) -> str:
    """In place of the vectors, it takes the reason why there are none."""
    upper = name.upper()
    if isinstance(vectors, str):
        return f"#define {upper}_HAS_SELF_TEST 0\n#define {upper}_NO_SELF_TEST_REASON {c_string(vectors)}\n"
    fills = [fill_statement(name, position, pattern) for position, pattern in enumerate(vectors.patterns)]
    guards = [
        _GUARD.format(side="input", position=position, size=pattern.size * np.dtype(pattern.port.dtype).itemsize)
        for position, pattern in enumerate(vectors.patterns)
    ]
    guards += [
        _GUARD.format(side="output", position=expected.position, size=expected.values.nbytes)
        for expected in vectors.expectations
    ]
    return _SELF_TEST.format(
        name=name,
        upper=upper,
        origin=_ORIGINS[vectors.runtime],
        calls=vectors.calls,
        level_function=level_function(name),
        fills="".join(fills),
        comparisons="".join(_comparison(name, expected) for expected in vectors.expectations),
        guards="".join(guards),
    )


def _comparison(name: str, expected: Expectation) -> str:
    values = _compared(expected.values)
    size = expected.values.size
    is_float = values.dtype.kind == "f"

    def literal(value: float) -> str:
        return f"{value:.8e}f" if is_float else str(int(value))

    wide = "float" if is_float else "int32_t" if values.itemsize < 4 else "int64_t"
    indent = " " * 6
    return _COMPARISON.format(
        position=expected.position,
        c_type=f"{name}_output_{expected.position}_t",
        count=values.size,
        values=textwrap.fill(", ".join(map(literal, values)), 116, initial_indent=indent, subsequent_indent=indent),
        wide=wide,
        index="i" if size == values.size else f"i * {_stride(size)}u % {size}u",
        step=_CHOICE if expected.each is None else _NUMBER.format(wide=wide, each=literal(expected.each)),
        total=literal(expected.total),
    )
