"""Gives the float model the outputs that the quantized one is to have, or already has."""

import re
from dataclasses import dataclass, replace

from quantkit.errors import Kind, Notice
from quantkit.formats.programs import export_program
from quantkit.passes.ending import CutOff, cut_at, is_inner_name
from quantkit.passes.splitting import SplitOutput, split_outputs
from quantkit.runtime.program import Program
from quantkit.tasks.task import Task

_PART_SUFFIX = re.compile(r"_+part\d+$")
_NOTHING_TO_SPLIT = "--split-outputs changed nothing, since no output is joined from parts in the graph."
_STALE_METADATA = (
    "The model's metadata still describes the outputs that --cut-at left out. A loader that goes by it will misread "
    "the new ones."
)


@dataclass(frozen=True)
class NewOutputs:
    task: Task
    """Its model and its program have them."""
    cuts: tuple[CutOff, ...] = ()
    splits: tuple[SplitOutput, ...] = ()

    @property
    def warnings(self) -> list[Notice]:
        program = self.task.program
        found = [Notice(Kind.SETTINGS, _NOTHING_TO_SPLIT)] if self.task.recipe.split_outputs and not self.splits else []
        is_described = bool(self.cuts and (program.metadata or program.attachments))
        return found + [Notice(Kind.INTERFACE, _STALE_METADATA)] * is_described


def cut_as_asked(task: Task) -> NewOutputs:
    """It changes the task's model."""
    cuts = cut_at(task.model, task.recipe.cut_at) if task.recipe.cut_at else ()
    return NewOutputs(_exported(task, is_cut=True) if cuts else task, cuts)


def split_as_asked(outputs: NewOutputs) -> NewOutputs:
    """It changes the task's model."""
    task = outputs.task
    splits = split_outputs(task.model) if task.recipe.split_outputs else ()
    return replace(outputs, task=_exported(task, task.program.is_cut), splits=splits) if splits else outputs


def like(task: Task, other: Program) -> Task:
    """If the other model was made with --cut-at or --split-outputs, the task's model is changed in the same way."""
    names, own = ([port.name for entry in one.entries for port in entry.outputs] for one in (other, task.program))
    new = [name for name in names if name not in own]
    wholes = dict.fromkeys(name if is_inner_name(task.model, name) else _PART_SUFFIX.sub("", name) for name in new)
    ends = [name for name in wholes if name not in own]
    is_cut = bool(ends) and all(is_inner_name(task.model, name) for name in ends) and bool(cut_at(task.model, ends))
    count = sum(len(subgraph.outputs) for subgraph in task.model.entry_subgraphs())
    is_split = len(names) > count and bool(split_outputs(task.model, fed_back=names))
    return _exported(task, is_cut) if is_cut or is_split else task


def _exported(task: Task, is_cut: bool) -> Task:
    return replace(task, program=replace(export_program(task.model, task.runner, task.source.title), is_cut=is_cut))
