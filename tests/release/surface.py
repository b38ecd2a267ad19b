"""Describes what the installed quantkit offers to programs, as a set of short facts.

A later release may add facts. A fact that disappears is a broken promise.
"""

import dataclasses
import inspect
import io
import json
import typing
from contextlib import chdir, redirect_stderr, redirect_stdout

import click
import numpy as np

import quantkit
from quantkit.cli.main import cli, run

# Programs construct these. The other classes they only receive.
CONSTRUCTED = ("Calls", "Recipe", "Rule", "Samples")

# In order, since some read what earlier ones wrote.
COMMANDS = (
    "calibrate model.tflite --data x.npy -o model.stats",
    "quantize model.tflite --data x.npy --io int8 --keep-float SOFTMAX -o int8.tflite",
    "compare model.tflite int8.tflite --data x.npy --labels y.npy --layers --metric mae",
    "compare model.tflite int8.tflite --data x.npy --min-sqnr 150",
    "tune model.tflite --data x.npy --min-sqnr 10 --effort fast -o tuned.tflite",
    "tune model.tflite --data x.npy --min-sqnr 150 --max-size 11KB --effort fast -o tuned.tflite",
    "quantize model.tflite --data x.npy --target edge-tpu --effort fast --save-recipe tpu.toml -o tpu.tflite",
    "quantize model.tflite --scheme dynamic --weight-bits 4 --c-array model.cc -o dynamic.tflite",
    "inspect int8.tflite",
    "inspect missing.tflite",
    "quantize model.tflite --no-such-flag",
    "demo folder",
)


def python_facts():
    for name in quantkit.__all__:
        value = getattr(quantkit, name)
        yield f"quantkit.{name}"
        if inspect.isfunction(value) or name in CONSTRUCTED:
            yield from _argument_facts(name, value)
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__ if base.__module__ == "builtins")
        if dataclasses.is_dataclass(value):
            yield from _member_facts(name, value)


def _argument_facts(name, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(typing.get_type_hints(function)[parameter.name])
            yield from (f"{name}() takes {option}" for option in options.__annotations__)
            continue
        yield f"{name}() takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}() takes {parameter.name} at position {position}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name}() has the default {parameter.name}={parameter.default!r}"
    yield f"{name}() requires only ({', '.join(required)})"


def _member_facts(path, kind, parents=()):
    """Members are named by the way to them from a public class, since the inner classes' names are private."""
    hints = typing.get_type_hints(kind)
    for name in {*dir(kind), *hints}:
        if name.startswith("_") or typing.get_origin(hints.get(name)) is typing.ClassVar:
            continue
        yield f"{path}.{name}"
        if callable(getattr(kind, name, None)):
            yield from _argument_facts(f"{path}.{name}", getattr(kind, name))
        for inner in _dataclasses_in(hints.get(name)):
            if inner.__name__ in quantkit.__all__:
                yield f"{path}.{name} holds {inner.__name__}"
            elif inner not in parents:
                yield from _member_facts(f"{path}.{name}", inner, (*parents, kind))


def _dataclasses_in(hint):
    if dataclasses.is_dataclass(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from _dataclasses_in(argument)


def flag_facts():
    for name, command in cli.commands.items():
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        required = [parameter for parameter in command.params if parameter.required]
        yield from (f"{name} takes an argument at position {position}" for position in range(len(arguments)))
        yield f"{name} requires only {len(required)} argument(s) and flag(s)"
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                yield from _option_facts(name, parameter)
    yield from (flag for parameter in cli.params for flag in parameter.opts)


def _option_facts(command, option):
    for flag in (*option.opts, *option.secondary_opts):
        yield f"{command} {flag} " + ("is a switch" if option.is_flag else "takes a value")
        if option.multiple:
            yield f"{command} {flag} may be repeated"
        if isinstance(option.default, str):
            yield f"{command} {flag} has the default {option.default}"
        # A flag that takes any text, or names beside its choices, is asked by `still_accepted`.
        for choice in getattr(option.type, "choices", ()):
            yield f"{command} {flag} accepts {choice}"


def still_accepted(fact):
    """Whether a fact about a flag's choice holds, even if the flag no longer lists its choices."""
    command, flag, verb, value = fact.split(" ", 3)
    if verb != "accepts" or command not in cli.commands:
        return False
    for option in cli.commands[command].params:
        if flag in option.opts:
            return option.type.convert(value, option, None) is not None
    return False


def command_facts(folder, model):
    """Run each command in an empty folder, on a classifier of 8x8 colour images with at least 4 classes."""
    (folder / "model.tflite").write_bytes(model.read_bytes())
    random = np.random.default_rng(0)
    np.save(folder / "x.npy", random.normal(size=(40, 8, 8, 3)).astype(np.float32))
    np.save(folder / "y.npy", random.integers(0, 4, 40))
    for command in COMMANDS:
        output = io.TextIOWrapper(io.BytesIO(), "utf-8")
        with chdir(folder), redirect_stdout(output), redirect_stderr(io.StringIO()):
            status = run([*command.split(), "--json"])
        output.seek(0)
        verb = command.split()[0]
        yield f"`{command}` exits with {status}"
        yield from _json_facts(f"{verb} --json: ", json.load(output))
    yield from (f"the commands write {path.relative_to(folder).as_posix()}" for path in folder.rglob("*"))
    header = (folder / "tuned.tradeoff.csv").read_text().splitlines()[0]
    yield from (f"column {place} of the tradeoff is {name}" for place, name in enumerate(header.split(",")))


def _json_facts(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _json_facts(f"{path}.{key}", item)
    elif isinstance(value, list):
        yield f"{path} is a list"
        for item in value:
            yield from _json_facts(f"{path}[]", item)
    elif value is not None:
        kinds = {bool: "a boolean", int: "a number", float: "a number", str: "text"}
        yield f"{path} is {kinds[type(value)]}"
