"""Runs a command, and turns errors and signals into messages and exit codes."""

import json
import warnings

import click

from quantkit.cli import commands, tuning
from quantkit.cli.exit_codes import BAD_INPUT, INTERRUPTED
from quantkit.cli.terminal import say, show_warning
from quantkit.errors import QuantkitError, QuantkitWarning
from quantkit.version import VERSION


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="quantkit")
def cli() -> None:
    """Quantize TFLite (LiteRT) models, and check the result.

    Exit status: 0 for success, 1 for a missed accuracy budget, 2 for bad input.
    """


for command in (*commands.ALL, tuning.tune):
    cli.add_command(command)


def run(arguments: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", QuantkitWarning)
            warnings.showwarning = lambda message, *_, **__: show_warning(str(message))
            return cli.main(arguments, prog_name="quantkit", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return _failed(arguments, error.format_message(), BAD_INPUT)
    except QuantkitError as error:
        message, status = str(error), BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        message, status = "Interrupted. Any existing output is untouched.", INTERRUPTED
    say(f"Error: {message}")
    return _failed(arguments, message, status)


def _failed(arguments: list[str], message: str, status: int) -> int:
    if "--json" in arguments:
        click.echo(json.dumps({"error": message}))
    return status
