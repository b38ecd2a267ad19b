"""Checks that a result takes the other input sizes that its source takes."""

from collections.abc import Iterator, Sequence

from quantkit.errors import Kind, Notice, RuntimeFailure, listed
from quantkit.passes.sizes import Resizing, Shape, shapes_at
from quantkit.passes.splitting import SplitOutput
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner


def resizing_warnings(
    program: Program, runner: Runner, resizings: Sequence[Resizing], splits: Sequence[SplitOutput]
) -> Iterator[Notice]:
    """At most one. The result is still sound at its stored size, which is all that most applications use."""
    for resizing in resizings:
        try:
            shapes, _ = shapes_at(program, runner, resizing.entry, resizing.inputs)
        except RuntimeFailure:
            fault = "does not run"
        else:
            if _joined(splits, program.entries[resizing.entry].signature, shapes) == resizing.outputs:
                continue
            fault = "gives outputs of other shapes"
        sizes = listed(map(list, resizing.inputs))
        text = f"DO NOT RESIZE the result: at {sizes} it {fault}, unlike the float model. Please report this."
        yield Notice(Kind.INTERFACE, text)
        return


def _joined(splits: Sequence[SplitOutput], signature: str | None, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """With the parts of each split output as that one output."""
    for split in splits:
        if split.signature == signature:
            parts = [shapes.pop(name) for name in split.parts]
            length = sum(part[split.axis] for part in parts)
            shapes[split.name] = (*parts[0][: split.axis], length, *parts[0][split.axis + 1 :])
    return shapes
