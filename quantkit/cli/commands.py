"""The commands."""

from pathlib import Path
from typing import Any

import click

from quantkit import api, demo
from quantkit.cli.comparing import compare, show_comparison
from quantkit.cli.exit_codes import DAMAGED, MISSED_BUDGET
from quantkit.cli.firmware import c_array_fields, show_c_array
from quantkit.cli.help import Command, Group
from quantkit.cli.options import (
    choice,
    data_options,
    json_option,
    member_option,
    recipe_options,
    report_options,
    required,
    run_options,
    target_option,
)
from quantkit.cli.outputs import C_SOURCE, OUTPUT
from quantkit.cli.summaries import show_inspection, show_quantized
from quantkit.cli.terminal import each_member, show, show_json
from quantkit.files import together


@click.command(
    cls=Command,
    examples=[
        ("int8, calibrated on a few hundred real inputs", "model.tflite --data samples.npy -o int8.tflite"),
        (
            "Photos, prepared as they were in training, and a report",
            "model.tflite --data photos/ --normalize imagenet\n--report report.html -o int8.tflite",
        ),
        ("8-bit weights alone, which needs no samples", "model.tflite --scheme dynamic -o dynamic.tflite"),
        (
            "For a microcontroller with 100 KB of RAM to spare, as a C array",
            "model.tflite --data samples.npy --target micro\n--max-ram 100KB --c-array model.cc -o int8.tflite",
        ),
    ],
)
@click.argument("model")
@click.option("-o", "--output", type=OUTPUT, required=True, metavar="OUT", help="The quantized .tflite, or bundle.")
@recipe_options
@click.option("--c-array", type=C_SOURCE, metavar="FILE", help="Also write the model as a C source and header.")
@report_options
@data_options
@Group.SAMPLES.option("--stats", metavar="FILE", help="Statistics from `calibrate`, in place of samples.")
@run_options
def quantize(
    model: str, output: str, c_array: str | None, save_recipe: str | None, as_json: bool, **options: Any
) -> int:
    """Quantize MODEL, verify the result and write it.

    If that is damaged or does not fit a budget, it is written and the exit code is 1.
    """
    with together():
        result = api.quantize(model, **options)
        result.save(output)
        c_files = result.save_c_array(c_array) if c_array else None
        if save_recipe:
            result.recipe.save(save_recipe)
    if as_json:
        show_json({"output": output, **c_array_fields(c_files), **result.to_dict()})
    else:
        show_quantized(result, output)
        show_c_array(c_files)
    if result.budgets and not result.budgets.met:
        return MISSED_BUDGET
    return DAMAGED if result.damaged else 0


@click.command(
    cls=Command,
    examples=[
        (
            "Read the samples once, then give `quantize` --stats model.stats",
            "model.tflite --data samples.npy -o model.stats",
        ),
    ],
)
@click.argument("model")
@click.option("-o", "--output", type=OUTPUT, required=True, metavar="FILE", help="The statistics file.")
@data_options
@run_options
def calibrate(model: str, output: str, data: Any, as_json: bool, **options: Any) -> None:
    """Save the statistics of MODEL's tensors, for `quantize --stats`."""
    statistics = api.calibrate(model, required(data), **options)
    statistics.save(output)
    if as_json:
        counts = {"samples": statistics.samples, "tensors": len(statistics.ranges)}
        show_json({"output": output, **counts, "notes": statistics.notes})
    else:
        show(f"Wrote {output}: {len(statistics.ranges)} tensors over {statistics.samples} samples.")
        for note in statistics.notes:
            show(note)


@click.command(
    cls=Command,
    examples=[
        ("Where the size, the arithmetic and the RAM go", "model.tflite"),
        ("What would stay float on a microcontroller", "model.tflite --target micro"),
    ],
)
@click.argument("model")
@choice("scheme", "The scheme to judge it for.  [default: int8]", "int8")
@target_option("The target to judge it for.  [default: litert]", "litert")
@member_option
@json_option
def inspect(model: str, scheme: str, target: str, member: tuple[str, ...], as_json: bool) -> None:
    """Show MODEL's inputs, outputs, ops and scales, and what would stay float."""
    inspection = api.inspect(model, scheme=scheme, target=target, member=member)
    if as_json:
        show_json(inspection.to_dict())
    else:
        for one in each_member(inspection):
            show_inspection(one)


@click.command("demo")
@click.argument("folder", metavar="[DIR]", default="quantkit-demo")
@json_option
def run_demo(folder: str, as_json: bool) -> None:
    """Calibrate, quantize and compare a small digit classifier in DIR (./quantkit-demo)."""
    model, calibration, test = demo.unpack(Path(folder))
    output = str(model.with_name("digits_int8.tflite"))
    result = api.quantize(model, calibration)
    result.save(output)
    report = str(model.with_name("digits_report.html"))
    comparison = api.compare(model, output, test, report=report)
    if as_json:
        show_json(
            {"quantize": {"output": output, **result.to_dict()}, "compare": comparison.to_dict(), "report": report}
        )
        return
    show(f"$ quantkit quantize {model} --data {calibration} -o {output}")
    show_quantized(result, output)
    show(f"$ quantkit compare {model} {output} --data {test} --report {report}")
    show_comparison(comparison)
    show(f"Open {report} in a browser for the report.")


ALL = (quantize, calibrate, compare, inspect, run_demo)
