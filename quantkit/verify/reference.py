"""Where the float model runs when the quantized one is on another runtime."""

from collections.abc import Iterable
from dataclasses import replace

from quantkit.errors import Kind, Notice, RuntimeFailure
from quantkit.evaluation.evaluator import Evaluator
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner
from quantkit.targets.catalog import find_target
from quantkit.targets.missing import can_load
from quantkit.targets.runtimes import INEXACT_RUNTIMES
from quantkit.verify.causes import made_up_samples

# Float kernels that only sum in another order agree far better than this, and a wrong kernel does far worse.
_SAME_DB = 60


def reference_beside(
    runner: Runner, reference: Program, quantized: Program, samples: Iterable[Sample] = ()
) -> tuple[Program, list[Notice]]:
    """Move the float model to the quantized one's runtime, so that their latencies compare.

    If it does not give LiteRT's numbers there, it stays where it is, and a warning is returned with it. That is judged
    on the samples, or on made-up inputs if there are none. Those are all positive, and so can hide a wrong kernel.
    """
    if quantized.runtime in INEXACT_RUNTIMES:
        text = f"The float model ran on the CPU, and the quantized one on {quantized.runtime}."
        return reference, [Notice(Kind.NOT_CHECKED, text)]
    moved = replace(reference, runtime=quantized.runtime, python=quantized.python)
    if moved == reference:
        return moved, []
    may_run = moved.runtime != "micro" or can_load(import_model(open_source(reference.path)), find_target("micro"))
    if may_run and _agree(runner, reference, moved, list(samples) or made_up_samples(reference)):
        return moved, []
    text = f"{moved.runtime} cannot run the float model correctly, so that ran on litert. The latencies do not compare."
    return reference, [Notice(Kind.NOT_CHECKED, text)]


def _agree(runner: Runner, first: Program, second: Program, samples: list[Sample]) -> bool:
    """Whether both run, and give the same outputs."""
    try:
        errors = Evaluator(runner, first, iter(samples)).evaluate(second).errors
    except RuntimeFailure:
        return False
    return not errors.total.other_shape.any() and errors.total.sqnr_db >= _SAME_DB
