"""Replaces the shapes that a file stores by those that the runtime computes.

LiteRT works every shape out again, so converters get away with storing placeholders, or no shapes at all. The passes
and the planner need true shapes, and TFLite Micro believes whatever the file says.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantkit.errors import RuntimeFailure
from quantkit.graph import codes
from quantkit.graph.model import Model, Subgraph, Tensor, reachable
from quantkit.ops.layers import layer_of
from quantkit.ops.table import calls_inline
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner

_log = logging.getLogger(__name__)


def correct_shapes(model: Model, program: Program, runner: Runner) -> None:
    """Correct, in place, a model as it was imported from the program's file. Inputs keep the shapes that it stores.

    Only the first entry point is asked. Files with several are recent, and Micro runs no other.
    """
    inputs_may_change = not all(tensor.is_static for tensor in model.subgraphs[0].inputs)
    # A delegate would keep the shapes of the tensors inside it to itself.
    program = replace(program, xnnpack=False)
    try:
        _take_shapes(model, program, runner, run=False, may_change=inputs_may_change)
        if lacks_shapes(model):
            # Some op learns its shape only from values, so the shapes after it can differ on every call.
            _take_shapes(model, program, runner, run=True, may_change=True)
    except RuntimeFailure as failure:
        # Weights can be quantized even if an op is missing. Anything else fails again, where it can be explained.
        _log.info("The stored shapes are used, since the runtime gave none: %s", failure)


def lacks_shapes(model: Model) -> bool:
    """Whether a layer's output is stored as a scalar, which is how a file says that it does not know."""
    return any(not op.output.shape for op in model.ops() if op.outputs and layer_of(op))


def _take_shapes(model: Model, program: Program, runner: Runner, *, run: bool, may_change: bool) -> None:
    subgraphs = reachable(model.subgraphs[:1], calls_inline)
    numbers = [model.subgraphs.index(subgraph) for subgraph in subgraphs]
    answer = runner.ask("shapes", [program], {"subgraphs": numbers, "run": run})
    corrected = 0
    for subgraph, rows in zip(subgraphs, answer, strict=True):
        shapes = dict(rows)
        for tensor in _computed(subgraph, is_entry=subgraph is model.subgraphs[0]):
            shape = tuple(shapes.get(tensor.index, tensor.shape))
            if shape != tensor.shape:
                tensor.shape_signature = _signature(tensor, shape, may_change)
                tensor.shape = shape
                corrected += 1
    if corrected:
        _log.info("The runtime corrected the stored shapes of %d tensor(s).", corrected)


def _computed(subgraph: Subgraph, is_entry: bool) -> Iterator[Tensor]:
    passed_in = [] if is_entry else subgraph.inputs
    written = [tensor for op in subgraph.ops for tensor in op.outputs]
    return (tensor for tensor in (*passed_in, *written) if tensor.dtype in codes.NUMPY_TYPES and tensor.data is None)


def _signature(tensor: Tensor, shape: Sequence[int], may_change: bool) -> tuple[int, ...] | None:
    """Which axes may change is known only if the file says so for a shape of this rank."""
    stored = tensor.shape_signature
    if stored is not None and len(stored) == len(shape):
        return tuple(-1 if declared == -1 else size for declared, size in zip(stored, shape, strict=True))
    return (-1,) * len(shape) if may_change and shape else None
