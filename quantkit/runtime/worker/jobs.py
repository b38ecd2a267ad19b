"""What a worker can be asked to do. Each job takes the loaded models and one payload."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from .engines import InterpreterEngine
from .loaded import Loaded


def predict(models: list[Loaded], samples: list[dict[str, Any]]) -> list[Any]:
    """Outputs, indexed by model, sample, call and output."""
    return [[list(model.calls(sample)) for sample in samples] for model in models]


def observe(models: list[Loaded], samples: list[dict[str, Any]]) -> list[Any]:
    """Reduce an instrumented model's reports over the samples. Each result comes with its report's first probe."""
    (model,) = models
    reports: dict[int, dict[str, Any]] = {}
    tables: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for place, sample in enumerate(samples):
        for (entry, _), outputs in zip(sample["calls"], model.calls(sample)):  # noqa: B905
            own = model.program["entries"][entry]["reports"] if sample["observed"] else ()
            for position, report in enumerate(own, -len(own)):
                first_probe = report["probes"][0]
                reports[first_probe] = report
                tables[first_probe][place].append(outputs[position])
    results = [(first, _reduce(report, tables[first])) for first, report in reports.items()]
    return [(first, result) for first, result in results if result is not None]


def _reduce(report: dict[str, Any], by_sample: dict[int, list[Any]]) -> Any:
    """None if the probes never ran."""
    reduction = report["reduction"]
    if reduction == "values":
        tables = [(place, _runs(report, outputs)) for place, outputs in by_sample.items()]
        return [(place, table) for place, table in tables if len(table)]
    table = _runs(report, [output for outputs in by_sample.values() for output in outputs])
    if not len(table):
        return None
    if reduction == "mean":
        return table.sum(axis=0, dtype=np.float64), len(table)
    if reduction == "histogram":
        return _histograms(table, report["widths"])
    return (np.fmax if reduction == "max" else np.fmin).reduce(table)


def _runs(report: dict[str, Any], outputs: list[Any]) -> Any:
    """[run, value], without the row of NaN that a loop's log starts from."""
    table = np.concatenate(outputs).reshape(-1, sum(report["widths"]))
    return table[~np.isnan(table).all(axis=1)] if np.isnan(table[:, 0]).any() else table


def _histograms(table: Any, widths: list[int]) -> list[Any]:
    """For each probe, its bins and their counts. A value's bin is the top 16 bits of its float32."""
    binned = table.view(np.uint32)
    binned >>= 16
    found = []
    for columns in np.split(binned, np.cumsum(widths)[:-1], axis=1):
        counts = np.bincount(columns.astype(np.intp).reshape(-1))
        bins = np.flatnonzero(counts > 0)
        found.append((bins.astype(np.uint16), counts[bins]))
    return found


def advance(models: list[Loaded], request: dict[str, Any]) -> list[Any]:
    """Run a piece of a model from files of stored values to others; return the shapes of each file's output.

    A file takes one of the piece's outputs whole, or only some of its pixels.
    """
    (model,) = models
    engine = model.engine
    assert isinstance(engine, InterpreterEngine)
    shapes: list[list[Any]] = [[] for _ in request["outputs"]]
    with ExitStack() as stack:
        readers = [stack.enter_context(open(item["path"], "rb")) for item in request["inputs"]]
        writers = [stack.enter_context(open(item["path"], "r+b")) for item in request["outputs"]]
        for number in range(request["count"]):
            model.deadline.renew()
            engine.run_on_files(readers, [item["shapes"][number] for item in request["inputs"]])
            for place, item in enumerate(request["outputs"]):
                shapes[place].append(engine.output(item["position"]).shape)
                writers[place].write(_taken(engine.output(item["position"]), item, number))
    return shapes


def _taken(value: Any, item: dict[str, Any], number: int) -> Any:
    """A pixel of -1 is padding, and gets zeros."""
    if item["pixels"] is None or not value.size:
        return value
    pixels = item["pixels"][number]
    found = value.reshape(-1, item["channels"]).take(pixels, axis=0, mode="clip")
    found[pixels < 0] = 0
    return found


def latency(models: list[Loaded], request: dict[str, Any]) -> list[float]:
    """The median seconds per call of each model, timed in turns so that a busy machine slows all alike."""
    for model in models:
        list(model.calls(request["sample"]))
    timings: list[list[float]] = [[] for _ in models]
    end = time.perf_counter() + request["seconds"]
    while len(timings[0]) < request.get("least_calls", 1) or time.perf_counter() < end:
        for position, model in enumerate(models):
            model.deadline.renew()
            start = time.perf_counter()
            model.engine.invoke_again()
            timings[position].append(time.perf_counter() - start)
    return [sorted(spent)[len(spent) // 2] for spent in timings]


def generate(models: list[Loaded], request: dict[str, Any]) -> dict[str, Any]:
    """Let a decoder write. After the calls of the prompt, each step is given the token that the last call chose.

    With no seed it takes the likeliest token, at the first steps among their `choices`. It ends at any of the `stops`.
    A decoder that rereads its text gets all new tokens, from `start` on. The result has the tokens, and the median
    seconds of a step.
    """
    (model,) = models
    random = None if request.get("seed") is None else np.random.default_rng(request["seed"])
    choices, start = request.get("choices", ()), request.get("start")
    *_, outputs = model.calls(request["prompt"])
    tokens: list[int] = []
    seconds = []
    for step, (entry, values) in enumerate(request["steps"]):
        scores = outputs[model.program["entries"][entry]["logits"]]
        logits = scores.reshape(-1, scores.shape[-1])[-1]
        if step < len(choices):
            tokens.append(max(choices[step], key=logits.__getitem__))
        else:
            # Adding Gumbel noise and taking the largest draws from the softmax.
            tokens.append(int(np.argmax(logits if random is None else logits + random.gumbel(size=logits.size))))
            if tokens[-1] in request.get("stops", ()):
                break
        inputs = list(values)
        text = inputs[request["tokens"]] = inputs[request["tokens"]].copy()
        rows = None if start is None else start + len(tokens)
        text.flat[start:rows] = tokens[-1:] if start is None else tokens
        began = time.perf_counter()
        (outputs,) = model.calls({"calls": [(entry, inputs)], "continues": True, "rows": rows})
        seconds.append(time.perf_counter() - began)
    return {"tokens": tokens, "seconds": float(np.median(seconds or [0]))}


def describe(models: list[Loaded], sample: dict[str, Any]) -> dict[str, Any]:
    """The runtime lays a model out on its first call, so a model that is freshly loaded runs the sample first."""
    (model,) = models
    if not model.has_run:
        list(model.calls(sample))
    return model.engine.describe()


def shapes(models: list[Loaded], request: dict[str, Any]) -> list[Any]:
    """The shapes that LiteRT computes for the tensors of some subgraphs. If asked, it first runs on zeros."""
    (model,) = models
    assert isinstance(model.engine, InterpreterEngine)
    if request["run"]:
        entry = model.program["entries"][0]
        model.engine.run(entry, [np.zeros(port["shape"], port["dtype"]) for port in entry["inputs"]])
    return model.engine.tensor_shapes(request["subgraphs"])


def resized(models: list[Loaded], request: dict[str, Any]) -> dict[str, Any]:
    """The shapes of an entry point's outputs, and of some subgraphs' tensors, when its inputs have other shapes."""
    (model,) = models
    assert isinstance(model.engine, InterpreterEngine)
    entry = model.program["entries"][request["entry"]]
    inputs = [np.zeros(request["inputs"][position], port["dtype"]) for position, port in enumerate(entry["inputs"])]
    outputs = model.engine.output_shapes(entry, inputs)
    return {"outputs": outputs, "tensors": model.engine.tensor_shapes(request["subgraphs"])}


def forget(models: list[Loaded], payload: None) -> None:
    """Asked with no models, so that the worker lets go of the last ones."""


JOBS: dict[str, Callable[[list[Loaded], Any], Any]] = {
    job.__name__: job for job in (predict, observe, advance, latency, generate, describe, shapes, resized, forget)
}
