"""TFLite Micro with an Arm Ethos-U NPU. The result is the input of Arm's compiler, Vela."""

from dataclasses import replace
from pathlib import Path

from quantkit.graph.model import Op
from quantkit.targets import micro, vela
from quantkit.targets.deployment import Deployment, Findings, Trial
from quantkit.targets.runtimes import install_hint

_NPU_INT16_OPS = """
    ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU LOGISTIC
    MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PACK PAD PADV2 RELU RELU6 RESHAPE RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX
    SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
"""
_NPU_INT8_OPS = f"""
    {_NPU_INT16_OPS} ARG_MAX BATCH_MATMUL ELU HARD_SWISH MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR
    UNIDIRECTIONAL_SEQUENCE_LSTM
"""
NPU_OPS = {"int8": frozenset(_NPU_INT8_OPS.split()), "int16": frozenset(_NPU_INT16_OPS.split())}


def _op_limits(op: Op, dtype: str) -> str:
    if (op.kind, dtype) == ("PRELU", "int16"):
        return "the target's compiler fails on its int16 form"
    return micro.TARGET.op_limits(op, dtype)


def _examine(trial: Trial) -> Findings:
    """Compile the result, only to learn where Vela places each op."""
    if not vela.is_installed():
        warning = f"Vela is not installed, so which ops the NPU takes was NOT CHECKED. {install_hint('ethos-u')}"
        return Findings(warnings=(warning,))
    compiled, on_cpu = vela.compile_for_npu(Path(trial.program.path), trial.runner.scratch_file())
    deployment = Deployment(
        unaccelerated=on_cpu,
        ops_to_register=micro.op_types(compiled),
        accelerator=vela.ACCELERATOR,
        partitions=sum(op.type == vela.NPU_OP for op in compiled.ops()),
    )
    return Findings(deployment, () if deployment.partitions else ("Vela places NO OP on the NPU.",))


TARGET = replace(
    micro.TARGET,
    name="ethos-u",
    precisions=("int8", "int16"),
    weight_bits=(8,),
    op_limits=_op_limits,
    accelerated=NPU_OPS,
    extra="ethos-u",
    examine=_examine,
    uncompilable=(("PRELU", "int16"),),
)
