"""--help, as a newcomer reads it."""

import re
import shlex

import click
import pytest

from quantkit.cli.help import Command
from quantkit.cli.main import cli

COMMANDS = [name for name, command in cli.commands.items() if isinstance(command, Command)]


def help_of(name):
    command = cli.commands[name]
    return command.get_help(click.Context(command, info_name=f"quantkit {name}", terminal_width=78))


@pytest.mark.parametrize("name", ["quantize", "tune", "compare", "calibrate"])
def test_the_usual_flags_come_first_and_examples_last(name):
    text = help_of(name)
    headings = re.findall(r"^(\S.*):$", text, re.MULTILINE)
    assert (headings[0], headings[-1]) == ("Usual options", "Examples") and len(set(headings)) == len(headings)
    assert "--data" in re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)[:2]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_listed_once_within_80_columns(name):
    text = help_of(name)
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    flags = [option.opts[-1] for option in cli.commands[name].params if isinstance(option, click.Option)]
    assert sorted(listed) == sorted([*flags, "--help"])
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_parse(name):
    examples = re.findall(rf"^  quantkit {name} (.*)", help_of(name).replace("\\\n", ""), re.MULTILINE)
    assert examples
    for example in examples:
        assert not cli.commands[name].make_context(name, shlex.split(example)).args
