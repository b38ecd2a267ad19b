"""The reference is generated, complete and current."""

import dataclasses
import inspect

import click

import quantkit
from quantkit import api
from quantkit.cli.main import cli
from scripts.write_reference import PAGE, page


def test_the_reference_is_current():
    assert PAGE.read_text("utf-8") == page(), "Run: python -m scripts.write_reference"


def test_it_has_every_name_field_option_and_flag():
    sections = {section.partition("\n")[0]: section for section in page().split("\n### ")}
    for name in quantkit.__all__:
        value = getattr(quantkit, name)
        if dataclasses.is_dataclass(value):
            public = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
            assert all(f"| `{field}` |" in sections[name] for field in public)
        elif inspect.isfunction(value):
            assert all(f"{argument}: " in sections[name] for argument in inspect.signature(value).parameters)
    options = "".join(text for name, text in sections.items() if name.endswith("Options"))
    assert all(f"| `{option}` |" in options for option in api.Options.__annotations__)
    assert "| `arena_bytes` |" in sections["Deployment"]
    for name, command in cli.commands.items():
        flags = [parameter.opts[-1] for parameter in command.params if isinstance(parameter, click.Option)]
        assert all(flag in sections[f"quantkit {name}"] for flag in flags)
