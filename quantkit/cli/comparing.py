"""The compare command, and a comparison as the terminal shows it."""

from typing import Any

import click

from quantkit import api
from quantkit.cli.exit_codes import MISSED_BUDGET
from quantkit.cli.help import Command, Group
from quantkit.cli.layers import show_diagnosis
from quantkit.cli.options import data_options, report_options, required, run_options, runtime_python_option, task_option
from quantkit.cli.terminal import each_member, say, show, show_json, show_table
from quantkit.evaluation.check import verdict_of
from quantkit.evaluation.detection.detector import KINDS, ORDERS, UNITS
from quantkit.evaluation.metrics import METRICS
from quantkit.evaluation.sentences import task_sentence, task_sentences
from quantkit.report.wording import FIGURE_HEADERS, OUTPUT_HEADERS, figure_rows, output_rows
from quantkit.results.comparison import Comparison
from quantkit.targets.runtimes import RUNTIMES

box_layout_option = Group.JUDGING.option(
    "--box-layout",
    metavar="WORDS",
    help=f"How a detector's outputs are laid out: {'|'.join(KINDS)}, {'|'.join(ORDERS)} and {'|'.join(UNITS)}, "
    "with commas between them.  [default: recognized]",
)


max_kl_option = Group.JUDGING.option(
    "--max-kl",
    type=float,
    metavar="NATS",
    help="For a model that writes: the most KL divergence of the next token.",
)


@click.command(
    cls=Command,
    examples=[
        ("Accuracy on photos in a folder for each class", "model.tflite int8.tflite --data test/"),
        ("Which layers lose accuracy, and why", "model.tflite int8.tflite --data test.npy --layers"),
        (
            "Fail a build that loses more than one point",
            "model.tflite int8.tflite --data test.npy\n--labels labels.npy --max-drop 1",
        ),
    ],
)
@click.argument("float_model", metavar="FLOAT")
@click.argument("quantized_model", metavar="QUANTIZED")
@click.option("--min-sqnr", type=float, metavar="DB", help="Exit 1 if any output, or any part of one, is below this.")
@click.option(
    "--max-drop", type=float, metavar="POINTS", help="Exit 1 if top-1, mAP or the --metric gets worse by more."
)
@max_kl_option
@click.option("--layers", is_flag=True, help="Find the layers that lose accuracy, and why.")
@click.option(
    "--metric",
    type=click.Choice(list(METRICS)),
    multiple=True,
    help="For regression, masks, detections, embeddings, ranked lists or transcripts. May be repeated.",
)
@task_option
@box_layout_option
@click.option("--runtime", type=click.Choice(RUNTIMES), default="litert", help="Where to run.  [default: litert]")
@runtime_python_option
@report_options
@data_options
@run_options
def compare(float_model: str, quantized_model: str, data: Any, as_json: bool, **options: Any) -> int:
    """Measure QUANTIZED, from any tool, against FLOAT."""
    comparison = api.compare(float_model, quantized_model, required(data), **options)
    if as_json:
        show_json(comparison.to_dict())
    else:
        for one in each_member(comparison):
            for note in one.notes:
                show(note)
            show(f"Compared on {one.samples} samples with {one.runtime}:")
            show_comparison(one)
            if one.diagnosis and options["layers"]:
                show_diagnosis(one.diagnosis)
    for message in comparison.missed:
        say(message)
    return MISSED_BUDGET if comparison.missed else 0


def show_comparison(comparison: Comparison) -> None:
    """The table of outputs, the table of figures, and what they say of the task."""
    show_table(OUTPUT_HEADERS, output_rows(comparison), numeric=[1, 2, 3, 4])
    show_table(FIGURE_HEADERS, figure_rows(comparison), numeric=[1, 2, 3])
    for sentence in (task_sentence(comparison), *task_sentences(comparison)):
        show(sentence)
    show(f"{verdict_of(comparison, ()).headline}.")
    for continuation in comparison.continuations:
        show(f"After {continuation.prompt!r}:")
        if continuation.float_text is not None:
            show(f"  float      {continuation.float_text!r}")
        show(f"  quantized  {continuation.quantized_text!r}")
