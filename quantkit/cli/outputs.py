"""Marks the flags that name files to write, and checks those files before a command starts.

A flag that is not marked counts as an input, so no flag's file can be overwritten by another's.
"""

from collections.abc import Callable, Mapping
from typing import Any

import click

from quantkit.files import PathLike, check_writable
from quantkit.formats.c_array import check_c_array
from quantkit.paths import check_overwrites

Companions = Callable[[str, Mapping[str, Any]], Mapping[str, PathLike]]
"""From a flag's value and all the command's arguments, to the files written beside it, by what messages call them."""


class OutputFile(click.types.StringParamType):
    """The type of a flag whose value is a file that the command writes."""

    name = "file"

    def __init__(self, companions: Companions = lambda path, arguments: {}) -> None:
        self.companions = companions


def _c_header(path: str, _arguments: Mapping[str, Any]) -> dict[str, PathLike]:
    _, header = check_c_array(path)
    return {"the header of --c-array": header}


OUTPUT = OutputFile()
C_SOURCE = OutputFile(_c_header)


def check_files(context: click.Context) -> None:
    """Refuse a command whose outputs cannot be written, or would overwrite an input or each other."""
    outputs: dict[str, PathLike] = {}
    inputs: dict[str, Any] = {}
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if value is None or isinstance(parameter.type, click.Choice):
            continue
        flag = max(parameter.opts, key=len)
        if isinstance(parameter.type, OutputFile):
            check_writable(value)  # The companions are named after it, so it must be a file name.
            outputs[flag] = value
            outputs |= parameter.type.companions(value, context.params)
        elif isinstance(parameter, click.Argument):
            inputs[f"the {flag.replace('_', ' ')}"] = value
        else:
            inputs[f"a file of {flag}"] = value
    check_overwrites(outputs, inputs)
