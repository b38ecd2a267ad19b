"""Accuracy, size, time and memory of quantkit beside TensorFlow and litert-quantizer."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import quantkit
from benchmarks.processes import LONGEST_FAILURE, cost_of
from quantkit.cli.terminal import show_table
from quantkit.formats.exporter import write_model
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph.model import Signature
from quantkit.passes import run_passes
from quantkit.passes.settings import PassSettings

EFFORTS = ("fast", "balanced", "best")
PEERS = ("tensorflow", "litert-quantizer", "litert-quantizer-profiler")
QUANTKIT = (sys.executable, "-m", "quantkit")
# A split of the samples is arrays, text, or a folder of photos.
SAMPLE_SUFFIXES = (".npz", ".txt", "")
HEADERS = ("Model", "Tool", "Float", "Score", "Int8 %", "Seconds", "Error", "KB", "Speedup", "Peak MiB", "")


@dataclass(frozen=True)
class Trial:
    """What is asked of every model. `main` describes the fields."""

    tools: Sequence[str]
    scheme: str
    flags: Sequence[str]
    compare_flags: Sequence[str]
    calibrated: bool
    repeat: int
    peer_python: str
    peer_recipe: str | None


def samples_of(model: Path, split: str) -> Path:
    paths = [model.with_suffix(f".{split}{suffix}") for suffix in SAMPLE_SUFFIXES]
    if found := next((path for path in paths if path.exists()), None):
        return found
    raise click.UsageError(f"None of these exists: {', '.join(map(str, paths))}.")


def write_for_peers(model: Path, path: Path) -> None:
    """The form that the peers need: dense float32 weights, builtin ops and a signature. It is not timed."""
    graph = import_model(open_source(model))
    if any(op.kind in ("DEQUANTIZE", "DENSIFY", "CUSTOM") for op in graph.ops()):
        graph = run_passes(graph, PassSettings(integers=False, canonical=False))
    # Given this entry, TensorFlow leaves every weight in float.
    graph.metadata = [entry for entry in graph.metadata if entry[0] != "keep_stablehlo_constant"]
    if not graph.signatures:
        main = graph.subgraphs[0]
        inputs, outputs = ({t.name: place for place, t in enumerate(side)} for side in (main.inputs, main.outputs))
        graph.signatures = [Signature("serving_default", main, inputs, outputs)]
    with path.open("wb") as file:
        write_model(graph, file)


def int8_share(model: Path) -> str:
    """The percentage of the multiply-adds that have 8-bit inputs. It is read from the file, whichever tool wrote it."""
    ops = quantkit.inspect(model).ops
    total = sum(op.multiply_adds for op in ops)
    narrow = sum(op.multiply_adds for op in ops if op.precision in ("int8", "uint8", "dynamic"))
    return f"{100 * narrow / total:.1f}" if total else ""


def figures_of(comparison: dict[str, Any], quantized: Path, seconds: float) -> list[object]:
    """The columns from Float to Speedup. The score is the task's own: a metric, perplexity or top-1."""
    if comparison["kl"] is not None:
        error = f"KL {comparison['kl']:.3f}"
        scores = comparison["float_perplexity"], comparison["quantized_perplexity"]
    else:
        error = f"{comparison['sqnr_db']:.1f} dB"
        scores = comparison["float_top1"], comparison["quantized_top1"]
    if metrics := comparison["metrics"]:
        scores = metrics[0]["float_value"], metrics[0]["quantized_value"]
    return [
        *("" if score is None else f"{score:.2f}" for score in scores),
        int8_share(quantized),
        f"{seconds:.2f}",
        error,
        round(comparison["quantized_bytes"] / 1e3),
        f"{comparison['float_latency_ms'] / comparison['quantized_latency_ms']:.2f}",
    ]


def rows_for(model: Path, trial: Trial, scratch: Path) -> Iterator[list[object]]:
    samples = samples_of(model, "calibration")
    prepared = scratch / "prepared.tflite"
    if set(trial.tools) & set(PEERS):
        write_for_peers(model, prepared)

    def command(tool: str) -> list[object]:
        if tool in PEERS:
            script = Path(__file__).with_name("peers.py")
            return [
                trial.peer_python,
                script,
                tool,
                trial.peer_recipe or trial.scheme,
                prepared,
                samples,
                scratch / tool,
            ]
        data = ["--data", samples] if trial.calibrated else []
        options = ["--scheme", trial.scheme, "--effort", tool, *data, *trial.flags]
        return [*QUANTKIT, "quantize", model, "-o", scratch / tool, *options]

    first = {tool: cost_of(command(tool), output=scratch / tool) for tool in trial.tools}
    working = [tool for tool in trial.tools if not first[tool].failure]
    # In turns, so that a slow spell of the machine falls on all alike.
    rounds = [
        {tool: cost_of(command(tool), watch_memory=False, output=scratch / tool) for tool in working}
        for _ in range(trial.repeat)
    ]
    for tool in trial.tools:
        start = [model.stem, tool if tool in PEERS else f"quantkit {tool}"]
        comparison = {"error": first[tool].failure} if first[tool].failure else compare(model, scratch / tool, trial)
        if "error" in comparison:
            yield [*start, *[""] * 8, comparison["error"][:LONGEST_FAILURE]]
            continue
        seconds = statistics.median(each[tool].seconds for each in rounds or [first])
        yield [*start, *figures_of(comparison, scratch / tool, seconds), round(first[tool].peak_mib), ""]


def compare(model: Path, quantized: Path, trial: Trial) -> dict[str, Any]:
    """`quantkit compare` on the test samples, as JSON. If it fails, the field `error` says why."""
    command = [*QUANTKIT, "compare", model, quantized, "--data", samples_of(model, "test"), *trial.compare_flags]
    finished = subprocess.run([*map(str, command), "--json"], capture_output=True, check=False)
    return dict(json.loads(finished.stdout))


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option(
    "--tool", "tools", multiple=True, type=click.Choice(EFFORTS + PEERS), help="Repeat it; an effort means quantkit."
)
@click.option("--scheme", default="int8", show_default=True)
@click.option("--flag", "flags", multiple=True, help="One more argument for quantkit, such as --flag=--integer-only.")
@click.option("--compare-flag", "compare_flags", multiple=True, help="The same for `quantkit compare`.")
@click.option("--samples/--no-samples", "calibrated", default=True, help="Whether quantkit gets the calibration split.")
@click.option("--repeat", default=0, help="Further runs to time, with no memory sampling; the median counts.")
@click.option("--peer-python", default=sys.executable, help="A Python that has the peers, if not this one.")
@click.option("--peer-recipe", help="litert-quantizer's recipe by name, if not the scheme's usual one.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A folder for the quantized models.")
def main(folder: Path, names: Sequence[str], tools: Sequence[str], keep: Path | None, **options: Any) -> None:
    """Benchmark each NAME.tflite in FOLDER, with its samples in NAME.calibration and NAME.test beside it.

    Each of those is a .npz file, a .txt file or a folder of photos. The other tools calibrate only on a .npz file.
    """
    trial = Trial(tools=tools or ("fast", "balanced", *PEERS[:2]), **options)
    models = [folder / f"{name}.tflite" for name in names] or sorted(folder.glob("*.tflite"))
    for model in models or [folder / "*.tflite"]:
        if not model.is_file():
            raise click.UsageError(f"{model} does not exist.")
        # A missing split is reported now, and not after the models before it have run.
        for split in ("calibration", "test"):
            samples_of(model, split)
    rows = list[list[object]]()
    for model in models:
        click.echo(model.stem, err=True)
        with tempfile.TemporaryDirectory() as scratch:
            rows += rows_for(model, trial, Path(scratch))
            for made in (Path(scratch, tool) for tool in trial.tools):
                if keep and made.exists():
                    keep.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(made, keep / f"{model.stem}.{made.name}.tflite")
    show_table(HEADERS, rows, numeric=range(2, 10))


if __name__ == "__main__":
    main()
