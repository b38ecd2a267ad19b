"""The compare command, and a comparison as the terminal shows it."""

from typing import Any

import click

from quantkit import api
from quantkit.cli.exit_codes import MISSED_BUDGET
from quantkit.cli.layers import show_diagnosis
from quantkit.cli.options import data_options, report_options, run_options, runtime_python_option
from quantkit.cli.terminal import say, show, show_json, show_table
from quantkit.evaluation.metrics import METRICS
from quantkit.report.wording import OUTPUT_HEADERS, change_sentence, figure_rows, output_rows
from quantkit.results.comparison import Comparison
from quantkit.targets.runtimes import RUNTIMES


@click.command()
@click.argument("float_model", metavar="FLOAT")
@click.argument("quantized_model", metavar="QUANTIZED")
@click.option("--min-sqnr", type=float, metavar="DB", help="Exit 1 if any output is below this.")
@click.option("--max-drop", type=float, metavar="POINTS", help="Exit 1 if top-1 falls by more.")
@click.option("--layers", is_flag=True, help="Find the layers that lose accuracy, and why.")
@click.option("--metric", type=click.Choice(METRICS), multiple=True, help="For regression or masks. May be repeated.")
@click.option("--runtime", type=click.Choice(RUNTIMES), default="litert", help="Where to run.  [default: litert]")
@runtime_python_option
@report_options
@data_options
@run_options
def compare(float_model: str, quantized_model: str, data: Any, as_json: bool, **options: Any) -> int:
    """Measure QUANTIZED, from any tool, against FLOAT."""
    if data is None:
        raise click.UsageError("Missing option '--data'.")
    comparison = api.compare(float_model, quantized_model, data, **options)
    if as_json:
        show_json(comparison.to_dict())
    else:
        show(f"Compared on {comparison.samples} samples with {comparison.runtime}:")
        show_comparison(comparison)
        if comparison.diagnosis and options["layers"]:
            show_diagnosis(comparison.diagnosis)
    for message in comparison.missed:
        say(message)
    return MISSED_BUDGET if comparison.missed else 0


def show_comparison(comparison: Comparison) -> None:
    """The table of outputs, the table of figures, and what they say of the task."""
    show_table(OUTPUT_HEADERS, output_rows(comparison), numeric=[1, 2, 3])
    show_table(("", "Float", "Quantized"), figure_rows(comparison), numeric=[1, 2])
    if comparison.top1_change:
        show(change_sentence(comparison.top1_change))
