"""Where the float model runs when the quantized one is on another runtime."""

from dataclasses import replace

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.errors import RuntimeFailure
from quantkit.evaluation.evaluator import Evaluator
from quantkit.verify.causes import made_up_samples

# Float kernels that only sum in another order agree far better than this, and a wrong kernel does far worse.
_SAME_DB = 60


def reference_beside(runner: Runner, reference: Program, quantized: Program) -> tuple[Program, list[str]]:
    """Move the float model to the quantized one's runtime, so that their latencies compare.

    If it does not give LiteRT's numbers there, it stays where it is, and a warning is returned with it.
    """
    moved = replace(reference, runtime=quantized.runtime, python=quantized.python)
    if moved == reference or _agree(runner, reference, moved):
        return moved, []
    note = f"{moved.runtime} cannot run the float model correctly, so that ran on litert. The latencies do not compare."
    return reference, [note]


def _agree(runner: Runner, first: Program, second: Program) -> bool:
    """Whether both run, and give the same outputs for made-up inputs."""
    try:
        errors = Evaluator(runner, first, iter(made_up_samples(first))).evaluate(second).errors
    except RuntimeFailure:
        return False
    return not errors.total.other_shape.any() and errors.total.sqnr_db >= _SAME_DB
