"""Writes docs/ops.md from the op table. Run it from the repository's root: python -m scripts.write_op_table"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from quantkit.ops import table
from quantkit.ops.spec import RUNTIME_LETTERS, Form, OpSpec, Support
from quantkit.plan.obstacles import why_not_in_table
from quantkit.targets.ethos_u import npu_ops
from quantkit.targets.micro_ops import MICRO_OPS, PLAIN_KERNELS

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
_INTRODUCTION = """\
# Ops

The forms of each op that give the right numbers on each target. The planner uses no others, and the tests run every
letter on the real runtime. This page is written by `python -m scripts.write_op_table` from `quantkit/ops/`.

| Letter | Target |
|---|---|
| L | `litert`: LiteRT 2.3 and later, with and without XNNPACK |
| O | `tflite-runtime`: release 2.14 |
| M | `micro`, and the CPU of `ethos-u`: TFLite Micro |
| N | Vela places it on the NPU of every Ethos-U, if its shapes allow |
| N85 | The same, on an Ethos-U85 only |

## Activations

XNNPACK says whether that delegate takes the int8 form. It takes no int16 op. FUNCTION is no builtin, but
[an activation as a table](spellings.md#activations-in-pieces).
"""
_WEIGHTS = """\
## Weights

By the number of scales. A layer whose shape rules a form out gets the nearest one, with the reason. `ethos-u` takes
only 8 bits. `micro` also takes 3 and 2 bits [in look-up tables](fitting.md#look-up-tables), wherever it takes 8 in a
layer that computes in integers.
"""


def _letters(support: Support) -> str:
    return " ".join(letter for letter, runtime in RUNTIME_LETTERS.items() if runtime in support.runtimes)


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:], ""])


def _npu_letter(kind: str, dtype: str) -> str:
    if kind in npu_ops("ethos-u55-128")[dtype]:
        return " N"
    return " N85" if kind in npu_ops("ethos-u85-128")[dtype] else ""


def _activation_row(kind: str, row: OpSpec) -> list[str]:
    cells = [_letters(row.support(dtype)) + _npu_letter(kind, dtype) for dtype in ("int8", "int16")]
    copies = row.tied or kind in (*table.CONTROL_FLOW, *table.VARIABLE_ACCESS)
    scale = "fixed" if row.fixed else "its own"
    if copies:
        scale = "none" if kind in table.COMPARISONS else "the input's"
    return [kind, *cells, "yes" * row.xnnpack, scale]


def _weight_rows() -> Iterator[list[object]]:
    def cells(form: Form) -> list[str]:
        return [_letters(support) for support in (form.channel, form.tensor, form.block)]

    for kind, row in sorted(table.TABLE.items()):
        for (dtype, bits), form in row.weights.forms.items() if row.weights else ():
            yield [kind, "dynamic" if dtype == "float32" else dtype, bits, *cells(form)]
    yield ["UNIDIRECTIONAL_SEQUENCE_LSTM", "dynamic", 8, *cells(Form(tensor=table.DYNAMIC_LSTM))]
    yield from (["Any", "weight-only", bits, *cells(form)] for bits, form in table.DEQUANTIZED.items())


def _reason_rows() -> list[tuple[str, str]]:
    kinds = ("CUSTOM", *table.WRONG_IN_INTEGERS)
    return [(kind, why_not_in_table(kind).template) for kind in sorted(kinds)]


def page() -> str:
    # FAKE_QUANT only carries a range, and is never written.
    rows = [_activation_row(kind, row) for kind, row in sorted(table.TABLE.items()) if kind != "FAKE_QUANT"]
    float_only = ", ".join(sorted(MICRO_OPS - {k for k, row in table.TABLE.items() if "micro" in row.int8.runtimes}))
    micro = f"Besides the ops marked M, Micro has these, which quantkit does not quantize there: {float_only}."
    faster = (
        "On XNNPACK these ops are much faster in float: a model of two int8 convolutions with one of them in between "
        "takes over twice as long with its int8 kernel, as `python -m benchmarks.ops` measures. They stay float unless "
        f"they are small, can be rewritten or `--integer-only` is given: {', '.join(sorted(table.FASTER_IN_FLOAT))}."
    )
    masks = (
        "The comparisons, and CAST from integers or booleans, take their integer forms only with `--integer-only`, on "
        "a target that prefers integers, or by a rule. CAST from float always stays float."
    )
    parts = [
        _INTRODUCTION,
        _table(("Op", "int8", "int16", "XNNPACK", "Output scale"), rows),
        _WEIGHTS,
        _table(("Op", "Scheme", "Bits", "Per channel", "Per tensor", "Per block"), _weight_rows()),
        f"float16 weights run on {_letters(table.FLOAT16)}.\n",
        "## Ops that stay float\n\nAny op with no row above stays float. Some have a reason beyond a missing kernel:\n",
        _table(("Op", "Reason"), _reason_rows()),
        textwrap.fill(masks, 120) + "\n",
        textwrap.fill(faster, 120) + "\n",
        textwrap.fill(f"{micro} A model with any other builtin op is refused, unless an Ethos-U takes it.", 120) + "\n",
        "## Integers and booleans on Micro\n\nFor values that are not quantized, such as indices, it has only these:\n",
        _table(("Type", "Ops"), [(dtype, ", ".join(sorted(kinds))) for dtype, kinds in PLAIN_KERNELS.items()]),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
