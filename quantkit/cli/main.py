"""Runs a command, and turns errors and signals into messages and exit codes."""

import functools
import json
import warnings
from typing import Any

import click

from quantkit.cli import commands, sweeping, tuning
from quantkit.cli.exit_codes import BAD_INPUT, INTERRUPTED
from quantkit.cli.outputs import check_files
from quantkit.cli.terminal import say, show_warning, showing_log
from quantkit.errors import QuantkitError, QuantkitWarning, printable
from quantkit.spelling import as_flags
from quantkit.version import VERSION


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="quantkit")
def cli() -> None:
    """Quantize TFLite (LiteRT) models, and check the result.

    Exit status: 0 for success, 1 for a missed budget or a damaged model, 2 for bad input.
    """


def _add_command(command: click.Command) -> None:
    """Add a command with what all of them share: `--verbose`, and the check of the files that it will write."""
    work = command.callback
    assert work

    @functools.wraps(work)
    def checked(verbose: bool, **arguments: Any) -> Any:
        context = click.get_current_context()
        if verbose:
            context.with_resource(showing_log())
        check_files(context)
        return work(**arguments)

    command.callback = checked
    command.params.append(click.Option(["-v", "--verbose"], is_flag=True, help="Show what each stage decides."))
    cli.add_command(command)


for _command in (*commands.ALL, tuning.tune, sweeping.sweep):
    _add_command(_command)


@as_flags()
def run(arguments: list[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", QuantkitWarning)
            warnings.showwarning = lambda message, *_, **__: show_warning(str(message))
            return cli.main(arguments, prog_name="quantkit", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return BAD_INPUT
    except click.ClickException as error:
        _show_usage(error)
        # click repeats a rejected argument as it was typed, line breaks included.
        return _failed(printable(error.format_message()), BAD_INPUT, arguments)
    except QuantkitError as error:
        return _failed(str(error), BAD_INPUT, arguments)
    except (click.Abort, KeyboardInterrupt):
        return _failed("Interrupted. No output was left half written.", INTERRUPTED, arguments)


def _show_usage(error: click.ClickException) -> None:
    if isinstance(error, click.UsageError) and error.ctx:
        say(*error.ctx.get_usage().splitlines(), f"Try '{error.ctx.command_path} --help' for help.", "")


def _failed(message: str, status: int, arguments: list[str]) -> int:
    """Report an error, also as JSON if that was asked for, and return the status."""
    say(*f"Error: {message}".splitlines())
    if "--json" in arguments:
        click.echo(json.dumps({"error": message}))
    return status
