"""The sweep command."""

import shutil
import sys
from pathlib import Path
from typing import Any

import click

from quantkit import api
from quantkit.cli.comparing import box_layout_option, max_kl_option
from quantkit.cli.exit_codes import MISSED_BUDGET
from quantkit.cli.help import Command, Group
from quantkit.cli.options import data_options, recipe_options, required, run_options
from quantkit.cli.outputs import OUTPUT
from quantkit.cli.sample_options import prepared_like
from quantkit.cli.terminal import say, show, show_json, show_table
from quantkit.cli.tuning import tune
from quantkit.files import together
from quantkit.paths import check_overwrites
from quantkit.recipe import CHOICES, SCHEMES, Recipe
from quantkit.report import sweep_table
from quantkit.results.folder import RECORD, check_folder, file_names
from quantkit.results.sweep import Sweep
from quantkit.spelling import flag
from quantkit.sweeping.forms import Wanted

_AS_FOR_TUNE = ("min_sqnr", "max_drop", "metric", "validation", "validation_labels")
# Each row has its own.
_OF_ONE_MODEL = ("scheme", "weight_bits", "block_size", "save_recipe")


def _borrowed_options() -> list[click.Parameter]:
    of_recipes = recipe_options(click.Command(None))
    assert isinstance(of_recipes, click.Command)
    return [
        *(option for option in reversed(of_recipes.params) if option.name not in _OF_ONE_MODEL),
        *(option for option in tune.params if option.name in _AS_FOR_TUNE),
    ]


@click.command(
    cls=Command,
    params=_borrowed_options(),
    examples=[
        ("Which scheme suits this model?", "model.tflite --data samples.npy"),
        (
            "The fastest file within half a point of float, with a plot",
            "model.tflite --data train/ --validation val/\n--max-drop 0.5 --report sweep.html",
        ),
        (
            "What fits a microcontroller",
            "model.tflite --data samples.npy --target micro\n--max-ram 64KB --max-size 200KB",
        ),
        ("Only some of the rows", "model.tflite --data samples.npy\n--scheme int8 --scheme dynamic --weight-bits 8"),
    ],
)
@click.argument("model")
@click.option("-o", "--output", metavar="DIR", help="The folder for the files.  [default: MODEL's name with -sweep]")
@click.option("--scheme", type=click.Choice(SCHEMES), multiple=True, help="Only this scheme. May be repeated.")
@click.option(
    "--weight-bits", type=click.Choice(CHOICES["weight_bits"]), multiple=True, help="Only this width. May be repeated."
)
@Group.PRECISION.option("--block-size", type=int, metavar="N", help="For the row in blocks; 0 for none.  [default: 32]")
@click.option("--report", type=OUTPUT, metavar="FILE.html", help="Write the result as one page, with plots.")
@box_layout_option
@max_kl_option
@data_options
@run_options
def sweep(
    model: str,
    output: str | None,
    data: Any,
    validation: tuple[str, ...],
    validation_labels: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Make each scheme and width of MODEL that the target runs, and recommend one.

    It prints their size, RAM, latency and accuracy, and writes each file with its recipe into DIR.
    If none is undamaged and within the budgets, it writes them all the same and exits with 1.
    """
    if validation_labels and not validation:
        raise click.UsageError("--validation-labels describes samples. Give them with --validation.")
    folder = f"{Path(model).absolute().stem}-sweep" if output is None else output
    checked_on = prepared_like(required(data), validation, validation_labels)
    _check_folder(folder, model, {"data": data, "validation": checked_on, **options})
    with together():
        result = api.sweep(model, data, validation=checked_on, **options)
        result.save(folder)
    if as_json:
        show_json({"output": folder, **result.to_dict()})
    else:
        _show_sweep(result, folder)
    if result.recommended is None:
        say(result.summary)
    return MISSED_BUDGET if result.recommended is None else 0


def _check_folder(folder: str, model: str, options: dict[str, Any]) -> None:
    """Before the long work, for every file that it may write."""
    wanted = Wanted.of(options["scheme"], options["weight_bits"] or CHOICES["weight_bits"], options["block_size"])
    names = [name for form in wanted.forms(Recipe()) for name in file_names(model, form.name)]
    check_folder(folder, names)
    if Path(folder).is_dir():
        outputs = {f"the sweep's {name}": Path(folder, name) for name in (*names, RECORD)}
        report = options.pop("report")
        inputs = {"the model": model} | {f"a file of {flag(name)}": value for name, value in options.items()}
        check_overwrites({**outputs, "--report": report}, inputs)


def _show_rows(result: Sweep) -> None:
    """As two tables, if one would not fit the terminal."""
    names, costs, accuracy = sweep_table.columns(result)
    whole = [names, *costs, *accuracy]
    width = sum(max(map(len, [column.header, *column.cells])) + 2 for column in whole) - 2
    fits = not sys.stdout.isatty() or width <= shutil.get_terminal_size().columns
    for columns in [whole] if fits else [[names, *costs], [names, *accuracy]]:
        numeric = [position for position, column in enumerate(columns) if column.is_numeric]
        show_table([column.header for column in columns], zip(*(one.cells for one in columns), strict=True), numeric)


def _show_sweep(result: Sweep, folder: str) -> None:
    _show_rows(result)
    show(f"{sweep_table.RECOMMENDED_MARK} recommended   {sweep_table.UNBEATEN_MARK} no other row beats it")
    for sentence in sweep_table.explanations(result):
        show(sentence)
    show()
    if missing := sweep_table.missing_groups(result):
        show_table(("Not made", "Because"), missing)
    made = [row for row in result.rows if row.model]
    show(f"Wrote these to {folder}, each with its recipe:")
    rows = [(row.file, row.flags, " ".join(row.notes)) for row in made]
    show_table(("File", "Flags for quantize", ""), rows)
    show(sweep_table.how_to_time(result))
    if result.recommended:
        show()
        show(f"Recommended: {Path(folder, result.row(result.recommended).file)}")
        show(result.summary)
