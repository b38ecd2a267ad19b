"""TFLite Micro with an Arm Ethos-U NPU. The result is the input of Arm's compiler, Vela."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantkit.graph.model import Op
from quantkit.targets import micro, vela
from quantkit.targets.deployment import Deployment, Findings, Trial
from quantkit.targets.runtimes import install_hint
from quantkit.targets.target import Target

# What Vela places on an Ethos-U55 when the shapes allow. The tests compile every op to check these lists.
_NPU_INT16_OPS = """
    ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOGISTIC
    MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PACK PAD PADV2 RELU RELU6 RESHAPE RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX
    SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK
"""
_NPU_INT8_OPS = f"""
    {_NPU_INT16_OPS} ARG_MAX BATCH_MATMUL ELU HARD_SWISH MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR
"""
NPU_OPS = {"int8": frozenset(_NPU_INT8_OPS.split()), "int16": frozenset(_NPU_INT16_OPS.split())}


def _op_limits(op: Op, dtype: str) -> str:
    if (op.kind, dtype) == ("PRELU", "int16"):
        return "the target's compiler fails on its int16 form"
    return micro.TARGET.op_limits(op, dtype)


def _examine(board: vela.Board, trial: Trial) -> Findings:
    """Compile the result, only to learn where Vela places each op."""
    on_micro = micro.TARGET.examine(trial)
    deployment = Deployment(arena_bytes=on_micro.deployment.arena_bytes)
    if not vela.is_installed():
        warning = f"Vela is not installed, so which ops the NPU takes was NOT CHECKED. {install_hint('ethos-u')}"
        return Findings(deployment, (warning, *on_micro.warnings))
    compiled, on_cpu = vela.compile_for_npu(Path(trial.program.path), trial.runner.scratch_file(), board)
    deployment = replace(
        deployment,
        unaccelerated=on_cpu,
        ops_to_register=micro.op_types(compiled),
        accelerator=board.accelerator,
        partitions=sum(op.type == vela.NPU_OP for op in compiled.ops()),
    )
    warnings = micro.age_warnings(compiled)
    if not deployment.partitions:
        warnings += ("Vela places NO OP on the NPU.",)
    return Findings(deployment, warnings)


def _configure(target: Target, options: Mapping[str, str]) -> Target:
    board = vela.choose_board(
        accelerator=options.get("vela_accelerator"),
        config=options.get("vela_config"),
        system_config=options.get("vela_system_config"),
        memory_mode=options.get("vela_memory_mode"),
    )
    return replace(target, examine=partial(_examine, board))


TARGET = replace(
    micro.TARGET,
    name="ethos-u",
    precisions=("int8", "int16"),
    weight_bits=(8,),
    op_limits=_op_limits,
    accelerated=NPU_OPS,
    extra="ethos-u",
    examine=partial(_examine, vela.Board()),
    options=("vela_accelerator", "vela_config", "vela_system_config", "vela_memory_mode"),
    configure=_configure,
)
