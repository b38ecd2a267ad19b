"""Runs a result without XNNPACK too, as applications do that turn it off or whose build of the runtime lacks it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantkit.data.store import Subset
from quantkit.errors import Kind, Notice, QuantkitError, RuntimeFailure
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.measures import DAMAGED_DB
from quantkit.graph.model import Model, Op, reachable
from quantkit.kernels import Array
from quantkit.kernels.measures import Z_95, decibels, error_sums
from quantkit.ops.layers import layer_of
from quantkit.plan.work import multiplications
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Outputs, Runner
from quantkit.targets.deployment import Deployment, Examination

# The builtin kernels are slow, and a fault of theirs shows on nearly any sample. All are run only if these differ.
_FIRST_SAMPLES = 4
# Kernels that only round differently leave a model's error about the same. This much more is twice the noise.
_MAX_LOSS_DB = 3.0
# Above this a model is as good as exact, and differences come from the order of float sums.
_EXACT_DB = 60.0
# A signature with more multiplications than this would take the builtin kernels many seconds for each call.
_MAX_WORK = 1e11
# The builtin kernel for blocks is a plain loop, about this many times slower than the others.
_BLOCKS_SLOWDOWN = 100


def verify_without_xnnpack(
    evaluator: Evaluator, held: Subset, program: Program, graph: Model, made_up: Sequence[Sample]
) -> Examination:
    """`program` has run with XNNPACK. It is judged on the held-out samples, or on `made_up` if those are given."""
    slow = {number for number, entry in enumerate(program.entries) if _work(graph, entry.subgraph) > _MAX_WORK}
    skipped = tuple(program.entries[number].signature or "" for number in sorted(slow))
    samples = [sample for sample in made_up if slow.isdisjoint(sample.entries)]
    held = Subset([] if made_up else [item for item in held.items if slow.isdisjoint(item.sample.entries)])
    only_xnnpack = Deployment(kernel_sets=("xnnpack",), xnnpack_only=skipped)
    if not samples and not len(held):
        return Examination(only_xnnpack)
    try:
        loss = (
            _loss_against_float(evaluator, program, graph, held)
            if len(held)
            else _disagreement(evaluator.runner, program, samples)
        )
    except RuntimeFailure as failure:
        if _runs(evaluator.runner, replace(evaluator.reference, xnnpack=False), samples or list(held[:1])):
            raise QuantkitError(
                *failure.args,
                "That was without XNNPACK, where the float model runs, so nothing was written. Please report this.",
            ) from failure
        warning = Notice(Kind.KERNELS, "The result runs only with XNNPACK, as the float model does.")
        return Examination(replace(only_xnnpack, xnnpack_only=()), (warning,))
    both = replace(only_xnnpack, kernel_sets=("xnnpack", "builtin"))
    return Examination(both, (Notice(Kind.KERNELS, loss),) if loss else ())


def _work(graph: Model, subgraph: int) -> int:
    def slowdown(op: Op) -> int:
        has_blocks = any(tensor.quantization and tensor.quantization.details for tensor in op.operands)
        return _BLOCKS_SLOWDOWN if has_blocks else 1

    ops = (op for inner in reachable([graph.subgraphs[subgraph]]) for op in inner.ops)
    return sum(multiplications(op) * slowdown(op) for op in ops)


def _runs(runner: Runner, program: Program, samples: Sequence[Sample]) -> bool:
    try:
        _outputs(runner, program, samples)
    except RuntimeFailure:
        return False
    return True


def _outputs(runner: Runner, program: Program, samples: Sequence[Sample]) -> list[Outputs]:
    return [outputs for _, (outputs,) in runner.predict([program], samples)]


def _loss_against_float(usual: Evaluator, program: Program, graph: Model, held: Subset) -> str:
    """A warning if the builtin kernels are clearly worse. If they also ruin the model, that is an error."""
    for samples in (held[:_FIRST_SAMPLES], held):
        evaluator = usual.on(samples)
        delegated = evaluator.evaluate(program).errors
        builtin = evaluator.evaluate(replace(program, xnnpack=False)).errors
        worse = _worse_parts(delegated, builtin, beyond_chance=samples is held)
        if not worse.any():
            return ""
    # A source that came partly quantized differs between the sets itself, which is no fault of the result.
    alike = usual.on(held, replace(usual.reference, xnnpack=False))
    worse &= _worse_parts(delegated, alike.evaluate(replace(program, xnnpack=False)).errors, beyond_chance=True)
    if not worse.any():
        return ""
    part = int(np.where(worse, builtin.ratios, -1).argmax())
    before, after = (decibels(float(errors.ratios[part])) for errors in (delegated, builtin))
    found = f"{builtin.parts.title(part)} is at {after:.1f} dB without XNNPACK, and at {before:.1f} dB with it"
    # Dynamic layers may differ by design: XNNPACK computes some in float, where the builtin kernels round.
    if after < DAMAGED_DB <= before and not any(map(_is_dynamic, graph.ops())):
        raise QuantkitError(f"The kernels disagree, so nothing was written: {found}. Please report this.")
    return f"The result is LESS ACCURATE WITHOUT XNNPACK: {found}. The other figures hold only with it."


def _worse_parts(delegated: Errors, builtin: Errors, beyond_chance: bool) -> Array:
    """Which parts the builtin kernels leave much worse than XNNPACK leaves any."""
    allowed = 10 ** (_MAX_LOSS_DB / 10)
    is_worse = builtin.ratios > max(allowed * delegated.ratios.max(), 10 ** (-_EXACT_DB / 10))
    if beyond_chance:
        # A paired test, since one sample that lands on the other side of a rounding can make most of the error.
        losses = builtin.by_sqnr.shares() - delegated.by_sqnr.shares()
        is_worse &= losses.sum(axis=0) > Z_95 * losses.std(axis=0) * np.sqrt(len(losses))
    return is_worse


def _is_dynamic(op: Op) -> bool:
    layer = layer_of(op)
    return layer is not None and op.output.is_float and not layer.weights.is_float


def _disagreement(runner: Runner, program: Program, samples: Sequence[Sample]) -> str:
    """With no float figure to go by, the two sets are held against each other."""
    # One after the other, so that a large model is in memory only once.
    delegated, builtin = (_outputs(runner, replace(program, xnnpack=on), samples) for on in (True, False))
    figures = [
        error_sums(first, second).sqnr_db
        for calls in zip(delegated, builtin, strict=True)
        for outputs in zip(*calls, strict=True)
        for first, second in zip(*outputs, strict=True)
        if first.dtype.kind == "f" and first.size
    ]
    if min(figures, default=DAMAGED_DB) >= DAMAGED_DB:
        return ""
    return (
        f"The result gives OTHER NUMBERS WITHOUT XNNPACK: on a trial input, an output is at {min(figures):.1f} dB "
        "from what it is with it."
    )
