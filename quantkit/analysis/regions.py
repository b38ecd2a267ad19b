"""Regions of ops that compute one tensor from one other, and running those on their own to see what they compute."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from quantkit.formats.programs import export_program
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner

# No norm has more ops than this with its gain and offset, nor has GELU with a polynomial for the error function.
_MAX_OPS = 48


def computed_from(data: Tensor, edges: Edges, admits: Callable[[Op], bool]) -> list[Op]:
    """The first few admitted ops that depend on nothing but the data, each after those that it reads."""
    known = [data]
    found: list[Op] = []
    for tensor in known:
        for op in edges.consumers[tensor]:
            if op not in found and len(found) < _MAX_OPS and admits(op) and set(op.computed) <= set(known):
                found.append(op)
                known.append(op.output)
    return found


def closed_regions(among: Sequence[Op], edges: Edges) -> Iterator[list[Op]]:
    """For each op from the last on, those that it needs, unless anything else reads one of their results."""
    for last in reversed(among):
        needed = {last.output}
        ops = []
        for op in reversed(among):
            if op.output in needed:
                ops.append(op)
                needed.update(op.operands)
        inner = [op.output for op in ops[1:]]
        if edges.outputs.isdisjoint(inner) and all(set(edges.consumers[tensor]) <= set(ops) for tensor in inner):
            yield ops[::-1]


def run_region(
    ops: Sequence[Op],
    data: Tensor,
    results: Sequence[Tensor],
    inputs: Sequence[Array],
    runner: Runner,
    xnnpack: bool = True,
) -> list[list[Array]]:
    """The results for each of the inputs. Raises RuntimeFailure."""
    piece = Subgraph("region", "region", [data], list(results), list(ops))
    program = replace(export_program(Model([piece]), runner, "a part of the model"), xnnpack=xnnpack)
    try:
        answers = runner.predict([program], [Sample((Call(0, (value,)),)) for value in inputs])
        return [calls[0] for _, (calls,) in answers]
    finally:
        runner.discard(program)
