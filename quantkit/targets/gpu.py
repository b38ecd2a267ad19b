"""LiteRT with its GPU accelerator, which runs the ops that it takes in float16 and leaves the rest to the CPU.

The limits here were found by running each op and form of weights alone on the WebGPU accelerator of LiteRT 2.4.1.
"""

import logging
from dataclasses import replace

import numpy as np

from quantkit.errors import Kind, Notice, RuntimeFailure, listed
from quantkit.formats.programs import export_program
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Op
from quantkit.kernels.measures import error_sums
from quantkit.ops.layers import Layer, WeightFormat
from quantkit.ops.table import CONVOLUTIONS, TABLE
from quantkit.runtime.program import Call, Program, Sample
from quantkit.runtime.runner import Runner
from quantkit.targets import gpu_rewrites
from quantkit.targets.deployment import Deployment, Examination, TrialRun
from quantkit.targets.runtimes import moved_to
from quantkit.targets.target import Target

_log = logging.getLogger(__name__)

# The two round differently, so they differ by about as much as a usable result differs from float: 15 dB at worst.
# An overflow or a wrong kernel gives about 0 dB.
_MIN_AGREEMENT_DB = 6

_LEFT_TO_THE_CPU = """
    ARG_MIN ASSIGN_VARIABLE BATCH_TO_SPACE_ND BROADCAST_TO EXPAND_DIMS FUNCTION GATHER_ND IF L2_NORMALIZATION
    LOG_SOFTMAX READ_VARIABLE RELU_0_TO_1 SELECT SPACE_TO_BATCH_ND SQUEEZE SVDF UNIDIRECTIONAL_SEQUENCE_LSTM WHILE
"""


def _op_limits(op: Op, dtype: str) -> str:
    return "the GPU accelerator's lookup is wrong unless its output is float" if op.kind == "EMBEDDING_LOOKUP" else ""


def _weight_limits(layer: Layer, precision: str, form: WeightFormat) -> str:
    kind = layer.op.kind
    if kind == "EMBEDDING_LOOKUP" and form.granularity != "channel":
        return "the GPU accelerator's lookup is right only with a scale for each row"
    if kind in (*CONVOLUTIONS, "TRANSPOSE_CONV"):
        least_bits = 4 if precision == "weight-only" else 8
        if form.bits < least_bits:
            return f"the GPU accelerator takes no {precision} convolution with {form.bits}-bit weights"
    return ""


def _locate(target: Target, runner: Runner, program: Program) -> tuple[Program, list[Notice]]:
    """Move the program to the GPU. If the accelerator does not load here, it stays on the CPU, with a warning."""
    not_run = "The result was run on the CPU, NOT ON A GPU, because"
    if program.state == "tensors":
        text = f"{not_run} LiteRT's CompiledModel cannot load a fused recurrent op's state tensors."
        return program, [Notice(Kind.NOT_CHECKED, text)]
    if any(entry.caches for entry in program.entries):
        text = f"{not_run} quantkit cannot keep a decoder's caches on the accelerator."
        return program, [Notice(Kind.NOT_CHECKED, text)]
    try:
        _run_one_op(runner)
    except RuntimeFailure as failure:
        _log.info("%s", failure)
        advice = "The verbose log shows why. Check it on a machine with a GPU: `quantkit compare --runtime gpu`."
        return program, [Notice(Kind.NOT_CHECKED, f"{not_run} LiteRT's GPU accelerator does not load here; {advice}")]
    return moved_to(program, "gpu", runner.runtime_python), []


def _run_one_op(runner: Runner) -> None:
    """Raises RuntimeFailure if the accelerator does not work at all, which must not be blamed on the user's model."""
    build = Builder("probe")
    data = build.tensor((1, 4))
    subgraph = build.subgraph([data], [build("RELU", data, shape=data.shape)])
    program = export_program(Model([subgraph]), runner, "a model of one op")
    sample = Sample((Call(0, (np.zeros(data.shape, np.float32),)),))
    runner.ask("predict", [moved_to(program, "gpu", runner.runtime_python)], [sample.message])


def _examine(trial: TrialRun) -> Examination:
    """The accelerator counts the ops that it leaves to the CPU, but does not name them."""
    facts = trial.facts_from("gpu")
    if not facts:
        return Examination()
    warnings = _disagreement_with_cpu(trial)
    if not facts["ops_on_cpu"]:
        return Examination(Deployment(accelerator="LiteRT's GPU accelerator", unaccelerated=()), warnings)
    reasons = listed((reason.rstrip(".") for reason in facts["reasons"]), 4)
    fallback = Notice(Kind.TARGET, f"The GPU accelerator leaves {facts['ops_on_cpu']} op(s) on the CPU: {reasons}.")
    return Examination(warnings=(*warnings, fallback))


def _disagreement_with_cpu(trial: TrialRun) -> tuple[Notice, ...]:
    """A warning if the same file gives other numbers on the CPU, since then more precise weights would not help."""
    assert trial.sample is not None
    on_cpu = replace(trial.program, runtime="litert", python="")
    ((_, (cpu_calls, gpu_calls)),) = trial.runner.predict([on_cpu, trial.program], [trial.sample])
    pairs = zip(cpu_calls[-1], gpu_calls[-1], strict=True)
    figures = [error_sums(cpu, gpu).sqnr_db for cpu, gpu in pairs if cpu.dtype.kind == "f"]
    if not figures or min(figures) >= _MIN_AGREEMENT_DB:
        return ()
    text = (
        f"The GPU and the CPU DISAGREE on this file: on one sample an output is at {min(figures):.1f} dB. The "
        "accelerator computes in float16, which keeps three digits and ends at 65504. If the model has larger "
        "values, scale its inputs, or run it with GpuOptions(enforce_f32=True)."
    )
    return (Notice(Kind.KERNELS, text),)


TARGET = Target(
    name="gpu",
    runtime="litert",
    precisions=("float", "int8"),
    op_limits=_op_limits,
    weight_limits=_weight_limits,
    accelerated=dict.fromkeys(("int8", "float"), frozenset(TABLE) - frozenset(_LEFT_TO_THE_CPU.split())),
    accelerator_time={"int8": 1.0, "float": 1.0},  # It computes both in float16.
    speedup=4.0,
    float_rules=gpu_rewrites.FLOAT_RULES,
    quantized_rules=gpu_rewrites.QUANTIZED_RULES,
    locate=_locate,
    examine=_examine,
)
