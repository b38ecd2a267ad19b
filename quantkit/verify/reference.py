"""Where the float model runs when the quantized one is on another runtime."""

from dataclasses import replace

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.errors import RuntimeFailure
from quantkit.evaluation.evaluator import Evaluator
from quantkit.verify.causes import made_up_samples

_SAME_DB = 60


def reference_beside(runner: Runner, reference: Program, quantized: Program) -> tuple[Program, list[str]]:
    """On the same runtime, so that latencies compare, if it gives LiteRT's numbers there. With any warning."""
    moved = replace(reference, runtime=quantized.runtime, python=quantized.python)
    if moved == reference or _agree(runner, reference, moved):
        return moved, []
    note = f"{moved.runtime} cannot run the float model correctly, so that ran on litert. The latencies do not compare."
    return reference, [note]


def _agree(runner: Runner, first: Program, second: Program) -> bool:
    try:
        errors = Evaluator(runner, first, iter(made_up_samples(first))).evaluate(second).errors
    except RuntimeFailure:
        return False
    return not errors.total.other_shape.any() and errors.total.sqnr_db >= _SAME_DB
