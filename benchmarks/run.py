"""Accuracy, size, time and memory of quantkit beside TensorFlow and litert-quantizer."""

import shutil
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import quantkit
from benchmarks.processes import cost_of
from quantkit.cli.terminal import show_table
from quantkit.formats.exporter import write_model
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph.model import Signature
from quantkit.passes import lower

EFFORTS = ("fast", "balanced", "best")
PEERS = ("tensorflow", "litert-quantizer", "litert-quantizer-profiler")
HEADERS = ("Model", "Tool", "SQNR dB", "Float top-1", "Top-1", "KB", "Speedup", "Seconds", "Peak MiB", "")


def write_for_peers(model: Path, path: Path) -> None:
    """The form that the peers need: dense float32 weights, builtin ops and a signature. It is not timed."""
    graph = import_model(open_source(model))
    if any(op.kind in ("DEQUANTIZE", "DENSIFY", "CUSTOM") for op in graph.ops()):
        graph = lower(graph, integers=False)
    # Given this entry, TensorFlow leaves every weight in float.
    graph.metadata = [entry for entry in graph.metadata if entry[0] != "keep_stablehlo_constant"]
    if not graph.signatures:
        main = graph.subgraphs[0]
        inputs, outputs = ({t.name: place for place, t in enumerate(side)} for side in (main.inputs, main.outputs))
        graph.signatures = [Signature("serving_default", main, inputs, outputs)]
    with path.open("wb") as file:
        write_model(graph, file)


def rows_for(
    model: Path, tools: Sequence[str], scheme: str, flags: Sequence[str], repeat: int, python: str, scratch: Path
) -> Iterator[list[object]]:
    samples = model.with_suffix(".calibration.npz")
    prepared = scratch / "prepared.tflite"
    write_for_peers(model, prepared)

    def command(tool: str) -> list[object]:
        if tool in PEERS:
            return [python, Path(__file__).with_name("peers.py"), tool, scheme, prepared, samples, scratch / tool]
        data = ["--data", samples] if scheme in ("int8", "int16") else []
        options = ["--scheme", scheme, "--effort", tool, *data, *flags]
        return [sys.executable, "-m", "quantkit", "quantize", model, "-o", scratch / tool, *options]

    first = {tool: cost_of(command(tool)) for tool in tools}
    working = [tool for tool in tools if not first[tool].failure]
    # In turns, so that a slow spell of the machine falls on all alike.
    rounds = [{tool: cost_of(command(tool), watch_memory=False) for tool in working} for _ in range(repeat)] or [first]
    for tool in tools:
        start = [model.stem, tool if tool in PEERS else f"quantkit {tool}"]
        try:
            if failure := first[tool].failure:
                raise quantkit.QuantkitError(failure)
            result = quantkit.compare(model, scratch / tool, model.with_suffix(".test.npz"))
        except quantkit.QuantkitError:
            yield [*start, *[""] * 7, failure or "its output does not run"]
            continue
        yield [
            *start,
            f"{result.sqnr_db:.1f}",
            *("" if share is None else f"{share:.2f}" for share in (result.float_top1, result.quantized_top1)),
            round(result.quantized_bytes / 1e3),
            f"{result.float_latency_ms / result.quantized_latency_ms:.2f}",
            f"{statistics.median(each[tool].seconds for each in rounds):.2f}",
            round(first[tool].peak_mib),
        ]


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option(
    "--tool", "tools", multiple=True, type=click.Choice(EFFORTS + PEERS), help="Repeat it; an effort means quantkit."
)
@click.option("--scheme", default="int8", show_default=True)
@click.option("--flag", "flags", multiple=True, help="One more argument for quantkit, such as --flag=--integer-only.")
@click.option("--repeat", default=0, help="Further runs to time, with no memory sampling; the median counts.")
@click.option("--peer-python", default=sys.executable, help="A Python that has the peers, if not this one.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="A folder for the quantized models.")
def main(
    folder: Path,
    names: Sequence[str],
    tools: Sequence[str],
    scheme: str,
    flags: Sequence[str],
    repeat: int,
    peer_python: str,
    keep: Path | None,
) -> None:
    """Benchmark each NAME.tflite in FOLDER, with NAME.calibration.npz and NAME.test.npz beside it."""
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    models = [folder / f"{name}.tflite" for name in names] or sorted(folder.glob("*.tflite"))
    needed = (model.with_suffix(suffix) for model in models for suffix in (".tflite", ".calibration.npz", ".test.npz"))
    if missing := next((path for path in needed if not path.is_file()), None if models else folder / "*.tflite"):
        raise click.UsageError(f"{missing} does not exist.")
    tools = tools or ("fast", "balanced", *PEERS[:2])
    rows = list[list[object]]()
    for model in models:
        click.echo(model.stem, err=True)
        with tempfile.TemporaryDirectory() as scratch:
            rows += rows_for(model, tools, scheme, flags, repeat, peer_python, Path(scratch))
            for made in (Path(scratch, tool) for tool in tools):
                if keep and made.exists():
                    keep.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(made, keep / f"{model.stem}.{made.name}.tflite")
    show_table(HEADERS, rows, numeric=range(2, 9))


if __name__ == "__main__":
    main()
