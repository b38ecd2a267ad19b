"""The tune command."""

import csv
import io
from collections.abc import Mapping
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import click

from quantkit import api
from quantkit.cli.comparing import box_layout_option, max_kl_option
from quantkit.cli.exit_codes import MISSED_BUDGET
from quantkit.cli.firmware import c_array_fields, show_c_array
from quantkit.cli.help import Command, Group
from quantkit.cli.options import data_options, recipe_options, report_options, required, run_options
from quantkit.cli.outputs import C_SOURCE, OutputFile
from quantkit.cli.sample_options import SOURCE_FORM, prepared_like
from quantkit.cli.summaries import show_quantized
from quantkit.cli.terminal import say, show, show_json, show_table
from quantkit.evaluation.metrics import METRICS
from quantkit.files import replacing, together
from quantkit.report.wording import size_text
from quantkit.results.tuning import Trial, TunedModel

_RECIPE_SUFFIX = ".recipe.toml"
_TRADEOFF_SUFFIX = ".tradeoff.csv"


def _beside(output: str, suffix: str) -> str:
    return str(Path(output).with_suffix(suffix))


def _files_beside(output: str, arguments: Mapping[str, Any]) -> dict[str, str]:
    """What tune writes besides the model, so that these files are checked like any other output."""
    files = {"the table beside --output": _beside(output, _TRADEOFF_SUFFIX)}
    if not arguments["save_recipe"]:
        files["the default of --save-recipe"] = _beside(output, _RECIPE_SUFFIX)
    return files


@click.command(
    cls=Command,
    examples=[
        (
            "Lose at most one point, on photos in a folder for each class",
            "model.tflite --data train/ --validation val/\n--max-drop 1 -o tuned.tflite",
        ),
        (
            "With no labels, keep every output close to the float model's",
            "model.tflite --data samples.npy --min-sqnr 30 -o tuned.tflite",
        ),
        ("The most accurate model that fits in 2 MB", "model.tflite --data samples.npy --max-size 2MB -o tuned.tflite"),
    ],
)
@click.argument("model")
@click.option(
    "-o", "--output", type=OutputFile(_files_beside), required=True, metavar="OUT", help="The quantized .tflite."
)
@click.option("--min-sqnr", type=float, metavar="DB", help="The least SQNR of any output, or any part of one.")
@click.option(
    "--max-drop", type=float, metavar="POINTS", help="The most that top-1, mAP or the --metric may get worse."
)
@click.option(
    "--metric",
    type=click.Choice(list(METRICS)),
    help="What --max-drop is about.  [default: top-1, or a detector's mAP]",
)
@box_layout_option
@max_kl_option
@click.option(
    "--validation",
    multiple=True,
    metavar=SOURCE_FORM,
    help="Samples for the final check, prepared like --data.  [default: a data.yaml's val, or some of --data]",
)
@Group.SAMPLES.option("--validation-labels", metavar="FILE", help="As --labels, for those samples.")
@click.option("--time-limit", type=float, metavar="SECONDS", help="Then settle for the best model so far.")
@recipe_options
@click.option("--c-array", type=C_SOURCE, metavar="FILE", help="Also write the model as a C source and header.")
@report_options
@data_options
@run_options
def tune(
    model: str,
    output: str,
    data: Any,
    validation: tuple[str, ...],
    validation_labels: str | None,
    c_array: str | None,
    save_recipe: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Find the cheapest quantization of MODEL that meets a budget.

    Beside OUT it writes the recipe that reproduces it (.recipe.toml) and the models that it tried (.tradeoff.csv).
    If the budget cannot be met, it writes the closest model and exits with 1.
    """
    if validation_labels and not validation:
        raise click.UsageError("--validation-labels describes samples. Give them with --validation.")
    recipe = save_recipe or _beside(output, _RECIPE_SUFFIX)
    tradeoff = _beside(output, _TRADEOFF_SUFFIX)
    checked_on = prepared_like(required(data), validation, validation_labels)
    with together():
        result = api.tune(model, data, validation=checked_on, **options)
        result.save(output)
        result.recipe.save(recipe)
        _save_tradeoff(result, tradeoff)
        c_files = result.model.save_c_array(c_array) if c_array else None
    if as_json:
        files = {"output": output, "recipe_file": recipe, "tradeoff_file": tradeoff, **c_array_fields(c_files)}
        show_json({**files, **result.to_dict()})
    else:
        show_quantized(result.model, output)
        _show_search(result, recipe, tradeoff)
        show_c_array(c_files)
    if not result.met:
        say(result.summary)
    return 0 if result.met else MISSED_BUDGET


def _save_tradeoff(result: TunedModel, path: str) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([[item.name for item in fields(Trial)], *map(astuple, result.tradeoff)])
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def _show_search(result: TunedModel, recipe: str, tradeoff: str) -> None:
    """The finished models from the cheapest on, the ops that were raised, and the verdict."""
    finished = sorted((trial for trial in result.tradeoff if trial.finished), key=lambda trial: trial.cost)
    rows = [
        (
            trial.raised_ops,
            size_text(trial.size_bytes),
            f"{trial.cost:.2f}",
            f"{trial.sqnr_db - result.tradeoff[0].sqnr_db:+.1f}",
            "chosen" if trial.chosen else "",
        )
        for trial in finished
    ]
    show_table(("Ops raised", "Size", "Cost", "SQNR gained (dB)", ""), rows, numeric=range(4))
    if raised := [op for op in result.model.ops if op.at in result.raised]:
        ops = [(op.at, op.type, op.precision, op.weight_bits, op.name) for op in raised]
        show_table(("Raised", "Op", "Precision", "Weight bits", "Name"), ops, numeric=[3], name=4)
    show(f"Wrote {recipe}, for `quantkit quantize --recipe`, and {len(result.tradeoff)} trial(s) to {tradeoff}.")
    if result.met:
        show(result.summary)
