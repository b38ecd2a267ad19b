"""How time and memory grow with the samples, the ops and the file, and what calibration costs."""

import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import numpy as np

import quantkit
from benchmarks.models import convolutions, dense_chain, normal, tanh_chain
from benchmarks.processes import Cost, cost_of
from quantkit.calibration.collect import instrumented_program
from quantkit.calibration.instrument import instrument
from quantkit.calibration.observers import MinMax, Request
from quantkit.data.feed import Feed
from quantkit.formats.importer import import_model
from quantkit.formats.programs import source_program
from quantkit.formats.source import open_source
from quantkit.preparation import prepare
from quantkit.runtime.runner import Runner

_GIGABYTES = 2.5


def _quantkit(*arguments: object, output: Path | None = None) -> Cost:
    cost = cost_of([sys.executable, "-m", "quantkit", *arguments], output=output)
    if cost.failure:
        raise click.ClickException(cost.failure)
    return cost


def _quantize(model: Path, scratch: Path, *options: object) -> Cost:
    output = scratch / "out.tflite"
    return _quantkit("quantize", model, "-o", output, *options, output=output)


def _growth(title: str, small: Cost, large: Cost) -> str:
    return (
        f"{title}: {small.seconds:.1f} s to {large.seconds:.1f} s ({large.seconds / small.seconds:.1f} times), "
        f"{small.peak_mib:.0f} MiB to {large.peak_mib:.0f} MiB ({large.peak_mib / small.peak_mib:.2f} times)"
    )


def more_samples(scratch: Path) -> Iterator[str]:
    model = convolutions(scratch / "cnn.tflite", lambda build, x: build("RELU", x, shape=x.shape), 6, 3)
    for count in (500, 5000):
        np.save(scratch / f"{count}.npy", normal(count, 32, 32, 32))
    for effort in ("fast", "balanced"):
        runs = (("--data", scratch / f"{count}.npy", "--samples", 0, "--effort", effort) for count in (500, 5000))
        yield _growth(f"500 to 5,000 samples, {effort}", *(_quantize(model, scratch, *run) for run in runs))


def more_ops(scratch: Path) -> Iterator[str]:
    np.save(scratch / "rows.npy", normal(8, 8))
    costs = []
    for count in (2000, 20_000):
        model = dense_chain(scratch / "chain.tflite", count, 8)
        quantkit.calibrate(model, scratch / "rows.npy").save(scratch / "chain.stats")
        costs.append(_quantize(model, scratch, "--stats", scratch / "chain.stats"))
    yield _growth("2,000 to 20,000 ops, from statistics", *costs)


def deeper_diagnosis(scratch: Path) -> Iterator[str]:
    """Every layer adds a little error and none stands out, which is the hardest case for a search."""
    data = ("--data", scratch / "rows.npy")
    np.save(data[1], normal(200, 32))
    comparing, tuning = [], []
    for layers in (100, 1000):
        model = tanh_chain(scratch / "chain.tflite", layers, 32)
        _quantize(model, scratch, *data, "--effort", "fast")
        comparing.append(_quantkit("compare", model, scratch / "out.tflite", *data, "--layers"))
        tuning.append(_quantkit("tune", model, *data, "--min-sqnr", 20, "-o", scratch / "tuned.tflite"))
    yield _growth("200 to 2,000 ops, compare --layers", *comparing)
    yield _growth("200 to 2,000 ops, tune", *tuning)


def large_file(scratch: Path) -> Iterator[str]:
    model = dense_chain(scratch / "large.tflite", round(_GIGABYTES * 1e9 / (4 * 4096**2)) + 1, 4096)
    size = model.stat().st_size
    for scheme in ("dynamic", "float16"):
        cost = _quantize(model, scratch, "--scheme", scheme)
        sqnr = quantkit.compare(model, scratch / "out.tflite", normal(2, 4096), jobs=1).sqnr_db
        peak = cost.peak_mib * 2**20 / size
        yield f"{size / 1e9:.2f} GB, {scheme}: {cost.seconds:.1f} s, peak {peak:.2f} times the file, {sqnr:.1f} dB"


def prelu(scratch: Path) -> Iterator[str]:
    for title, shape in (("channel", (1, 1, 32)), ("element", (32, 32, 32))):
        alpha = np.abs(normal(*shape, scale=0.2))
        model = convolutions(scratch / "prelu.tflite", lambda b, x, a=alpha: b("PRELU", x, a, shape=x.shape), 7, 3)  # type: ignore[misc]
        timed = quantkit.compare(
            model, quantkit.quantize(model, normal(16, 32, 32, 32), effort="fast"), normal(4, 32, 32, 32)
        )
        speedup = timed.float_latency_ms / timed.quantized_latency_ms
        yield f"PRELU after each layer, a slope per {title}: speedup {speedup:.2f}"


def calibration_cost(model: Path) -> str:
    """The workers' whole job for a set of samples, with the observers of min/max calibration against without."""
    source = open_source(model)
    graph = import_model(source)
    with Runner(jobs=1) as bare_runner, Runner(jobs=1) as observing_runner:
        bare = source_program(source, graph, bare_runner)
        simplified = prepare(graph, quantkit.Recipe())
        requests = [Request(tensor.key, MinMax()) for op in simplified.ops() for tensor in op.float_outputs()]
        observed = instrumented_program(instrument(simplified, requests), simplified, observing_runner, bare.entries)
        samples = list(Feed(model.with_suffix(".calibration.npz"), bare, limit=16))
        ratios = []
        for _ in range(12):
            seconds = []
            for runner, job, program in ((bare_runner, "predict", bare), (observing_runner, "observe", observed)):
                start = time.perf_counter()
                list(runner.run(job, [program], samples))
                seconds.append(time.perf_counter() - start)
            ratios.append(seconds[1] / seconds[0])
    return f"{model.stem}: min/max calibration takes {statistics.median(ratios[1:]):.2f} times bare inference"


PARTS: dict[str, Callable[[Path], Iterator[str]]] = {
    "samples": more_samples,
    "ops": more_ops,
    "diagnosis": deeper_diagnosis,
    "large": large_file,
    "prelu": prelu,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--calibration",
    "models",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="NAME.tflite, with NAME.calibration.npz beside it.",
)
def main(parts: tuple[str, ...], models: tuple[Path, ...]) -> None:
    """With no arguments, every part. `large` needs 7 GB of disk and of memory."""
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    for model in models:
        print(calibration_cost(model), flush=True)
    for part in parts or (() if models else PARTS):
        with tempfile.TemporaryDirectory() as scratch:
            for line in PARTS[part](Path(scratch)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
