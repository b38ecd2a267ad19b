"""The layout of --help: flags in groups, the usual ones first, and examples at the end."""

import itertools
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# Nearly every run needs these, whichever decorator brings them.
_FIRST = ("output", "data")
# These are added to every command.
_LAST = ("verbose", "help")
# A command with no more flags than this has no groups.
_FEW_FLAGS = 8


class Group(Enum):
    """The headings, in order. A flag that is declared with plain `click.option` goes under the first."""

    USUAL = "Usual options"
    SAMPLES = "Samples and labels"
    PHOTOS = "Photos"
    AUDIO_AND_TEXT = "Audio and text"
    TABLES = "Tables"
    PRECISION = "Precision and accuracy"
    PORTS = "The model's inputs and outputs"
    JUDGING = "Judging the answers"
    FILES = "Recipes and reports"
    VELA = "Arm Ethos-U"
    RUNNING = "Running"

    def option(self, *names: str, **settings: Any) -> Decorator:
        """As `click.option`, for a flag under this heading."""
        return click.option(*names, cls=_GroupedOption, group=self, **settings)


class _GroupedOption(click.Option):
    def __init__(self, *args: Any, group: Group, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.group = group


def _group_of(parameter: click.Parameter) -> Group:
    if isinstance(parameter, _GroupedOption):
        return parameter.group
    return Group.RUNNING if "--help" in parameter.opts or parameter.name in _LAST else Group.USUAL


def _place(parameter: click.Parameter) -> tuple[bool, int, bool]:
    return isinstance(parameter, click.Option), list(Group).index(_group_of(parameter)), parameter.name not in _FIRST


class Command(click.Command):
    """Each example is a comment and the arguments that follow the command's name, which may take several lines."""

    def __init__(self, *args: Any, examples: Sequence[tuple[str, str]] = (), **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.params.sort(key=_place)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        if len(flags) <= _FEW_FLAGS:
            super().format_options(ctx, formatter)
            return
        for group, members in itertools.groupby(flags, _group_of):
            with formatter.section(group.value):
                formatter.write_dl([record for flag in members if (record := flag.get_help_record(ctx))])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.examples:
            with formatter.section("Examples"):
                # They are never wrapped, so that they can be pasted.
                formatter.write("".join(f"  {line}".rstrip() + "\n" for line in self.example_lines()))

    def example_lines(self) -> list[str]:
        """As a shell takes them."""
        texts = [
            f"# {comment}\nquantkit {self.name} " + arguments.replace("\n", " \\\n    ")
            for comment, arguments in self.examples
        ]
        return "\n\n".join(texts).splitlines()
