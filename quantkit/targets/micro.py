"""TFLite Micro, on a microcontroller's CPU."""

import numpy as np

from quantkit.errors import Kind, Notice, listed
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph.lookup_tables import has_tables
from quantkit.graph.model import UNSTAMPED, Model, Op, Quantization
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops import recurrent
from quantkit.ops.layers import Layer, WeightFormat, stored_format
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets import vendor_kernels
from quantkit.targets.deployment import Deployment, Examination, TrialRun
from quantkit.targets.micro_ops import CUSTOM_OPS, MICRO_OPS, RECENT_OPS, loading_limits
from quantkit.targets.target import Target, on_installed_runtime


def _op_limits(op: Op, dtype: str) -> str:
    """Micro has only the plain kind of integer LSTM."""
    if op.kind != recurrent.LSTM:
        return ""
    extras = (*recurrent.PEEPHOLES, recurrent.PROJECTION, *recurrent.LAYER_NORMS)
    has_coupled_gates = op.optional(recurrent.INPUT_WEIGHTS[0]) is None
    if has_coupled_gates or any(map(op.optional, extras)):
        return "micro runs no LSTM with peepholes, a projection, a layer norm or coupled gates"
    return ""


def _emulates(layer: Layer, precision: str, form: WeightFormat) -> bool:
    """A depthwise layer's channels differ too much in size to share a scale, and its few weights are cheap to scale."""
    return (layer.op.kind, precision, form) == ("DEPTHWISE_CONV_2D", "weight-only", WeightFormat(8, "channel"))


@rule("DEQUANTIZE", scope="scaling")
def dequantize_with_one_scale(op: Op, build: Rewrite) -> None:
    """Micro's DEQUANTIZE gives all channels the first scale, so expand at scale 1 and let a MUL apply the scales."""
    stored = op.input(0)
    if stored.data is None or stored_format(stored) != WeightFormat(8, "channel"):
        return
    assert stored.quantization is not None
    scales = stored.quantization.scales
    all_equal = bool((scales == scales[0]).all())
    steps = stored.derive("steps", quantization=Quantization.symmetric(scales[:1] if all_equal else np.ones(1)))
    expanded = op.output if all_equal else op.output.derive("steps")
    build.changed(inputs=[steps], outputs=[expanded], version=UNSTAMPED)
    if not all_equal:
        along_channels = stored.quantization.broadcast_shape(len(stored.shape))
        build.op("MUL", [expanded, scales.astype(np.float32).reshape(along_channels)], op.outputs)


ANY_BOARD_RULES = (dequantize_with_one_scale, *vendor_kernels.VENDOR_RULES)


def op_types(model: Model) -> tuple[str, ...]:
    """The ops that an application must register to run the model."""
    return tuple(sorted({op.type for op in model.ops()}))


def age_warnings(model: Model) -> tuple[Notice, ...]:
    """Warnings for the forms that the copy of Micro in a board's package may be too old for."""
    warnings = []
    if dense := [op.name for op in model.ops() if _is_dense_by_channel(op)]:
        text = (
            f"FULLY_CONNECTED {listed(dense, 3)}: a scale per channel needs TFLite Micro of 2024-09-27 or newer, "
            "and board packages often carry an older copy. For those, use --per-tensor, or a recipe's rule with "
            'op = "FULLY_CONNECTED" and per_tensor = true.'
        )
        warnings.append(Notice(Kind.TARGET, text))
    if recent := [kind for kind in op_types(model) if kind in RECENT_OPS]:
        text = (
            f"TFLite Micro gained {listed(recent)} in 2023 or later, and board packages often carry an older copy. "
            "If the resolver has no call for an op, your board needs a newer Micro."
        )
        warnings.append(Notice(Kind.TARGET, text))
    if has_tables(model):
        text = (
            "Some weights are in look-up tables, which need the DECODE op that TFLite Micro gained in 2025. Board "
            "packages often carry an older copy, and no other runtime has that op. Weights of 4 or 8 bits need none."
        )
        warnings.append(Notice(Kind.TARGET, text))
    return tuple(warnings)


def _is_dense_by_channel(op: Op) -> bool:
    table = op.input(1).quantization if op.kind == "FULLY_CONNECTED" else None
    return table is not None and len(table.scales) > 1


def _locate(target: Target, runner: Runner, program: Program) -> tuple[Program, list[Notice]]:
    """Firmware may bring kernels for its own custom ops, but the Micro on this computer has none of them."""
    custom = {op.type for op in import_model(open_source(program.path)).ops() if op.kind == "CUSTOM"}
    lacking = sorted(name for name in custom if not name.startswith(CUSTOM_OPS))
    if not lacking:
        return on_installed_runtime(target, runner, program)
    warning = Notice(
        Kind.NOT_CHECKED,
        f"The result was run on litert, NOT ON micro, which has no kernel for the custom op(s) {listed(lacking)}. "
        "Your firmware must register its own.",
    )
    return program, [warning]


def _examine(trial: TrialRun) -> Examination:
    arena_bytes = trial.facts_from("micro").get("arena_bytes")
    deployment = Deployment(ops_to_register=op_types(trial.graph), arena_bytes=arena_bytes)
    return Examination(deployment, age_warnings(trial.graph))


TARGET = Target(
    name="micro",
    runtime="micro",
    table_bits=(3, 2),
    op_limits=_op_limits,
    weight_limits=vendor_kernels.weight_limits,
    emulates=_emulates,
    prefers_integers=True,
    expands_weights_once=False,
    # An estimate: vendors tune the int8 and int16 kernels, and leave float to the reference ones.
    cpu_time={"int8": 1.0, "int16": 2.0, "float": 8.0},
    ops=MICRO_OPS,
    loading_limits=loading_limits,
    one_signature=True,
    resizes=False,
    quantized_rules=vendor_kernels.ESP32_S3_RULES + ANY_BOARD_RULES,
    locate=_locate,
    examine=_examine,
    plans_arena=True,
)
