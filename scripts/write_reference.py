"""Writes docs/reference.md from the code: the commands' help, and the public names' signatures and docstrings.

Run it as `python -m scripts.write_reference`.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import sys
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import quantkit
from quantkit.cli.help import Command
from quantkit.cli.main import cli
from quantkit.errors import Kind

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

_INTRODUCTION = """# Reference

Every command, flag, function and result field. If you are new here, start with the [walkthrough](walkthrough.md).
This page is generated from the code by `python -m scripts.write_reference`.
"""
_PYTHON = """## Python functions

The public names are those that `import quantkit` gives. Every submodule is private. `PathLike` is a string or a path
object, and `ModelLike` is one of those or a model's bytes. An option that is left out or `None` takes its default.
"""
_PARTS = """## Parts of results

You receive these inside the results above, and do not import them. Their fields are public, and `--json` prints them
under the same names.
"""
_LINE_WIDTH = 120


@dataclasses.dataclass(frozen=True)
class _Field:
    """An annotated attribute of a class, as its source spells it."""

    name: str
    type: str
    default: str
    description: str


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = [" ".join(cell.split()).replace("|", r"\|") for cell in cells]
        return f"| {' | '.join(escaped)} |\n"

    return line(headers) + "|---" * len(headers) + "|\n" + "".join(map(line, rows))


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _prose(text: str) -> str:
    """Escape what Markdown would take for emphasis or a tag, outside code spans."""
    parts = text.split("`")
    parts[::2] = [re.sub(r"([*<])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


# The command line.


def _flags(command: click.Command) -> dict[str, tuple[str, str]]:
    """By each flag's long name, how it is written and its help."""
    context = click.Context(command)
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    records = {option.opts[-1]: option.get_help_record(context) for option in options}
    return {flag: record for flag, record in records.items() if record}


def _command_section(command: click.Command, earlier: Sequence[click.Command]) -> Iterator[str]:
    """A flag that an earlier command has with the same help is only named, so that each is described once."""
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    yield f"### quantkit {command.name}\n"
    yield f"```\nquantkit {command.name} {usage}\n```\n"
    yield _prose(inspect.cleandoc(command.help or "")) + "\n"
    own = _flags(command)
    reminders = []
    for other in earlier:
        shared = [flag for flag, record in _flags(other).items() if own.get(flag) == record]
        for flag in shared:
            del own[flag]
        if shared:
            names = ", ".join(map(_code, shared))
            reminders.append(f"As for [`{other.name}`](#quantkit-{other.name}): {names}.")
    if own:
        yield _table(("Flag", "Meaning"), [(_code(form), _prose(text)) for form, text in own.values()])
    for reminder in reminders:
        yield textwrap.fill(reminder, _LINE_WIDTH, break_on_hyphens=False) + "\n"
    if isinstance(command, Command) and command.examples:
        yield "\n".join(["```sh", *command.example_lines(), "```\n"])


def _command_line() -> Iterator[str]:
    yield "## Commands\n"
    yield "`quantkit --version` prints the version, and every command takes `-h` or `--help`.\n"
    commands = list(cli.commands.values())
    for position, command in enumerate(commands):
        yield from _command_section(command, commands[:position])


# The Python interface. Types are taken from the source, where aliases are not yet expanded.


def _definition(value: Any) -> Any:
    """The syntax tree of a function or class."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _description(value: Any) -> str:
    """The docstring as written. A dataclass that has none would otherwise show a made-up one."""
    return _prose(ast.get_docstring(_definition(value)) or "")


def _default(value: ast.expr | None) -> str:
    """A field's default, whether it is written plainly or inside `field(...)`."""
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "field":
        settings = {keyword.arg: ast.unparse(keyword.value) for keyword in value.keywords}
        return f"{settings['default_factory']}()" if "default_factory" in settings else settings.get("default", "")
    return ast.unparse(value) if value else ""


def _own_fields(kind: type) -> Iterator[_Field]:
    """The public fields in a class's own body, each with the string that follows it."""
    for statement, following in itertools.pairwise([*_definition(kind).body, None]):
        if not isinstance(statement, ast.AnnAssign):
            continue
        name = ast.unparse(statement.target)
        annotation = ast.unparse(statement.annotation).replace("'", '"').replace("Notice", "str")
        if name.startswith("_") or annotation.startswith("ClassVar"):
            continue
        description = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
        yield _Field(name, annotation, _default(statement.value), _prose(description))


def _bases(kind: type) -> list[type]:
    """The class and those of quantkit's that it extends. Only the source tells, since a TypedDict forgets its bases."""
    namespace = vars(sys.modules[kind.__module__])
    parents = [namespace.get(ast.unparse(base), object) for base in _definition(kind).bases]
    ours = [parent for parent in parents if parent.__module__.startswith("quantkit")]
    return [kind, *(base for parent in ours for base in _bases(parent))]


def _options_class(function: Callable[..., Any]) -> Any:
    """The TypedDict that lists a function's keyword options, if it has them."""
    keywords = inspect.getfullargspec(function).varkw
    return typing.get_args(typing.get_type_hints(function)[keywords])[0] if keywords else None


def _signature(function: Callable[..., Any]) -> tuple[list[str], str]:
    """The parameters other than `self` and `cls`, and the type of the result."""
    definition = _definition(function)
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        node = next(node for node in ast.walk(definition.args) if isinstance(node, ast.arg) and node.arg == name)
        if node.annotation is None:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        stars = "**" if parameter.kind is parameter.VAR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        annotation = ast.unparse(node.annotation).strip("'")
        parameters.append(f"{stars}{name}: {annotation}{default}")
    return parameters, ast.unparse(definition.returns).strip("'")


def _function_section(function: Callable[..., Any]) -> Iterator[str]:
    parameters, result = _signature(function)
    lines = "".join(f"    {parameter},\n" for parameter in parameters).replace("'", '"')
    yield f"### {function.__name__}\n"
    yield f"```python\ndef {function.__name__}(\n{lines}) -> {result}: ...\n```\n"
    yield _description(function) + "\n"
    if options := _options_class(function):
        links = [f"[{kind.__name__}](#{kind.__name__.lower()})" for kind in _bases(options)]
        yield f"Its keyword options are those of {', '.join(links)}.\n"


def _options_section(kind: type) -> Iterator[str]:
    """An option with no description of its own has that of the recipe's setting, or else the help of its flag."""
    flags = [parameter for parameter in cli.commands["quantize"].params if isinstance(parameter, click.Option)]
    helps = {option.name: _prose(option.help or "") for option in flags}
    helps |= {setting.name: setting.description for setting in _own_fields(quantkit.Recipe) if setting.description}
    yield f"### {kind.__name__}\n"
    if description := _description(kind):
        yield description + "\n"
    rows = [(_code(f.name), _code(f.type), f.description or helps.get(f.name, "")) for f in _own_fields(kind)]
    yield _table(("Option", "Type", "Meaning"), rows)


def _member_rows(kind: type) -> Iterator[tuple[str, str]]:
    """The constructor, if one is written out, and the public methods and properties."""
    for base in _bases(kind):
        written = {node.name for node in _definition(base).body if isinstance(node, ast.FunctionDef)}
        for name, member in vars(base).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if name not in written or (name.startswith("_") and name != "__init__"):
                continue
            parameters, result = _signature(function)
            if isinstance(member, property):
                form = f"{name}: {result}"
            elif name == "__init__":
                form = f"{kind.__name__}({', '.join(parameters)})"
            else:
                owner = f"{kind.__name__}." if isinstance(member, classmethod) else ""
                form = f"{owner}{name}({', '.join(parameters)}) -> {result}"
            yield _code(form), _description(function)


def _class_section(kind: type) -> Iterator[str]:
    yield f"### {kind.__name__}\n"
    if description := _description(kind):
        yield description + "\n"
    records = filter(dataclasses.is_dataclass, reversed(_bases(kind))) if dataclasses.is_dataclass(kind) else [kind]
    fields = [field for base in records for field in _own_fields(base)]
    # Only the classes that programs construct have defaults that matter to them.
    is_constructed = kind.__name__ in quantkit.__all__ and not hasattr(kind, "to_dict")
    if fields and is_constructed and any(field.default for field in fields):
        rows = [(_code(f.name), _code(f.type), _code(f.default), f.description) for f in fields]
        yield _table(("Field", "Type", "Default", "Meaning"), rows)
    elif fields:
        yield _table(("Field", "Type", "Meaning"), [(_code(f.name), _code(f.type), f.description) for f in fields])
    if members := list(_member_rows(kind)):
        yield _table(("Method or property", "Meaning"), members)


def _dataclasses_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        yield hint
    for argument in typing.get_args(hint):
        yield from _dataclasses_in(argument)


def _parts_of(classes: Sequence[type]) -> list[type]:
    """The other dataclasses that their public fields lead to."""
    found = list(classes)
    for kind in found:
        for name, hint in typing.get_type_hints(kind).items():
            if not name.startswith("_"):
                found += [inner for inner in _dataclasses_in(hint) if inner not in found]
    return sorted(found[len(classes) :], key=lambda kind: kind.__name__)


def _python_interface() -> Iterator[str]:
    public = [getattr(quantkit, name) for name in quantkit.__all__]
    functions = [value for value in public if inspect.isfunction(value)]
    classes = [value for value in public if inspect.isclass(value)]
    yield _PYTHON
    for function in functions:
        yield from _function_section(function)
    yield "## Keyword options\n"
    option_classes = filter(None, map(_options_class, functions))
    for kind in dict.fromkeys(base for options in option_classes for base in _bases(options)):
        yield from _options_section(kind)
    yield "## Python classes\n"
    for kind in classes:
        yield from _class_section(kind)
    yield _PARTS
    for kind in _parts_of(classes):
        yield from _class_section(kind)


def _kinds_of_warning() -> Iterator[str]:
    definition = _definition(Kind).body[1:]
    pairs = zip(definition[::2], definition[1::2], strict=True)
    yield "## Kinds of warning\n"
    yield _description(Kind) + "\n"
    yield _table(("Kind", "Meaning"), [(_code(name.value.value), text.value.value) for name, text in pairs])


def page() -> str:
    return "\n".join([_INTRODUCTION, *_command_line(), *_python_interface(), *_kinds_of_warning()])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
