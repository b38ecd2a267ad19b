"""The commands."""

import os
from pathlib import Path
from typing import Any

import click

from quantkit import api, demo
from quantkit.cli.exit_codes import MISSED_BUDGET
from quantkit.cli.layers import show_diagnosis
from quantkit.cli.options import (
    choice,
    data_options,
    json_option,
    recipe_options,
    report_options,
    run_options,
    runtime_python_option,
    target_option,
)
from quantkit.cli.summaries import show_comparison, show_inspection, show_quantized
from quantkit.cli.terminal import say, show, show_json
from quantkit.errors import QuantkitError
from quantkit.evaluation.metrics import METRICS
from quantkit.files import check_writable
from quantkit.formats.c_array import check_c_array
from quantkit.targets.runtimes import RUNTIMES


def check_outputs(model: str, *outputs: str | None) -> None:
    """Before any long work."""
    targets = [check_writable(path) for path in outputs if path is not None]
    if len({*targets, Path(os.path.realpath(model))}) <= len(targets):
        raise QuantkitError("An output would overwrite the model or another output. Give each a path of its own.")


def required(data: Any) -> Any:
    if data is None:
        raise click.UsageError("Missing option '--data'.")
    return data


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="OUT", help="The quantized .tflite.")
@click.option("--stats", metavar="FILE", help="Statistics from `calibrate`, in place of samples.")
@click.option("--c-array", metavar="FILE", help="Also write the model as a C source and header.")
@recipe_options
@report_options
@data_options
@run_options
def quantize(
    model: str, output: str, c_array: str | None, save_recipe: str | None, as_json: bool, **options: Any
) -> None:
    """Quantize MODEL, verify the result and write it."""
    c_files = map(str, check_c_array(c_array) if c_array else ())
    check_outputs(model, output, *c_files, save_recipe, options["report"], options["explorer"])
    result = api.quantize(model, **options)
    result.save(output)
    if c_array:
        result.save_c_array(c_array)
    if save_recipe:
        result.recipe.save(save_recipe)
    if as_json:
        show_json({"output": output, **result.to_dict()})
    else:
        show_quantized(result, output)


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FILE", help="The statistics file.")
@data_options
@run_options
def calibrate(model: str, output: str, data: Any, as_json: bool, **options: Any) -> None:
    """Save the statistics of MODEL's tensors, for `quantize --stats`."""
    check_outputs(model, output)
    statistics = api.calibrate(model, required(data), **options)
    statistics.save(output)
    if as_json:
        show_json({"output": output, "samples": statistics.samples, "tensors": len(statistics.ranges)})
    else:
        show(f"Wrote {output}: {len(statistics.ranges)} tensors over {statistics.samples} samples.")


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
def compare(
    float_model: str,
    quantized_model: str,
    data: Any,
    as_json: bool,
    **options: Any,
) -> int:
    """Measure QUANTIZED, from any tool, against FLOAT."""
    comparison = api.compare(float_model, quantized_model, required(data), **options)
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


@click.command()
@click.argument("model")
@choice("scheme", "The scheme to judge it for.  [default: int8]", "int8")
@target_option("The target to judge it for.  [default: litert]", "litert")
@json_option
def inspect(model: str, scheme: str, target: str, as_json: bool) -> None:
    """Show MODEL's inputs, outputs, ops and scales, and what would stay float."""
    inspection = api.inspect(model, scheme=scheme, target=target)
    if as_json:
        show_json(inspection.to_dict())
    else:
        show_inspection(inspection)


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
