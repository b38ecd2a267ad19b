"""Models as files that the workers can run."""

from dataclasses import replace

from quantkit.formats.exporter import write_model
from quantkit.formats.source import Source
from quantkit.graph.functions import with_functions_written
from quantkit.graph.in_place import safe_in_place
from quantkit.graph.interface import entries_of, holds_state, state_of
from quantkit.graph.model import Model
from quantkit.graph.stand_ins import with_stand_ins
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner


def _program(model: Model, path: str, title: str) -> Program:
    return Program(
        path,
        entries_of(model),
        title,
        state_of(model),
        hidden_state=holds_state(model.subgraphs[1:]),
        metadata=dict(model.metadata).get("TFLITE_METADATA", b""),
        attachments=tuple(model.attachments),
        values=sum(tensor.size for op in model.ops() for tensor in (*op.operands, *op.outputs)),
    )


def source_program(source: Source, model: Model, runner: Runner) -> Program:
    """The user's own file, byte for byte."""
    path = source.path
    if path is None:
        path = runner.scratch_file(".tflite")
        path.write_bytes(source.content)
    return _program(model, str(path), source.title)


def export_program(model: Model, runner: Runner, title: str) -> Program:
    model = safe_in_place(with_functions_written(model))
    program = _program(model, _written(model, runner), title)
    stand_in = with_stand_ins(model)
    return replace(program, stand_in=_written(stand_in, runner)) if stand_in else program


def _written(model: Model, runner: Runner) -> str:
    path = runner.scratch_file(".tflite")
    with path.open("wb") as file:
        write_model(model, file)
    return str(path)
