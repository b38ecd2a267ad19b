"""What a worker can be asked to do. Each job takes the loaded models and one payload."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from .loaded import Loaded


def predict(models: list[Loaded], samples: list[dict[str, Any]]) -> list[Any]:
    """Outputs, indexed by model, sample, call and output."""
    return [[list(model.calls(sample)) for sample in samples] for model in models]


def observe(models: list[Loaded], samples: list[dict[str, Any]]) -> list[Any]:
    """Reduce a tapped model's extra outputs to (key, low, high, bins, counts) rows."""
    (model,) = models
    seen: dict[tuple[int, int], list[Any]] = {}
    for sample in samples:
        for (entry, _), outputs in zip(sample["calls"], model.calls(sample)):  # noqa: B905
            for number, tap in enumerate(model.program["entries"][entry]["taps"]):
                record = seen.setdefault((entry, number), [tap, -np.inf, []])
                record[1] = np.fmax(record[1], outputs[tap["extremes"]])
                if tap["values"] is not None:
                    bits = outputs[tap["values"]].reshape(-1, sum(tap["widths"])).view(np.uint32)
                    record[2].append((bits >> 16).astype(np.uint16))
    return [row for record in seen.values() for row in _summarize(*record)]


def _summarize(tap: dict[str, Any], extremes: Any, binned: list[Any]) -> list[Any]:
    rows, start = [], 0
    table = np.concatenate(binned) if binned else None
    for position, key in enumerate(tap["keys"]):
        bins = counts = None
        if table is not None:
            every = np.bincount(table[:, start : start + tap["widths"][position]].reshape(-1))
            bins = np.flatnonzero(every > 0).astype(np.uint16)
            counts, start = every[bins], start + tap["widths"][position]
        rows.append((key, -float(extremes[len(tap["keys"]) + position]), float(extremes[position]), bins, counts))
    return rows


def advance(models: list[Loaded], request: dict[str, Any]) -> list[Any]:
    """Run a piece of a model from files of stored values to others; return each output's shapes."""
    (model,) = models
    entry = model.program["entries"][0]
    shapes: list[list[Any]] = [[] for _ in request["outputs"]]
    with ExitStack() as stack:
        readers = [(stack.enter_context(open(item["path"], "rb")), item) for item in request["inputs"]]
        writers = [stack.enter_context(open(path, "wb")) for path in request["outputs"]]
        for number in range(request["count"]):
            model.deadline.renew()
            inputs = []
            for file, item in readers:
                inputs.append(np.empty(item["shapes"][number], item["dtype"]))
                file.readinto(inputs[-1].reshape(-1).view(np.uint8).data)
            for position, value in enumerate(model.engine.run(entry, inputs)):
                writers[position].write(value.reshape(-1).view(np.uint8).data)
                shapes[position].append(value.shape)
    return shapes


def latency(models: list[Loaded], request: dict[str, Any]) -> list[float]:
    """The median seconds per call of each model, timed in turns so that a busy machine slows all alike."""
    for model in models:
        list(model.calls(request["sample"]))
    timings: list[list[float]] = [[] for _ in models]
    end = time.perf_counter() + request["seconds"]
    while not timings[0] or time.perf_counter() < end:
        for position, model in enumerate(models):
            model.deadline.renew()
            start = time.perf_counter()
            model.engine.invoke_again()
            timings[position].append(time.perf_counter() - start)
    return [sorted(spent)[len(spent) // 2] for spent in timings]


def generate(models: list[Loaded], request: dict[str, Any]) -> dict[str, Any]:
    """Let a decoder write. After the calls of the prompt, each step is given the token that the last call chose.

    With no seed it takes the likeliest token. The result has the tokens, and the median seconds of a step.
    """
    (model,) = models
    random = None if request["seed"] is None else np.random.default_rng(request["seed"])
    *_, outputs = model.calls(request["prompt"])
    tokens = []
    seconds = []
    for entry, inputs in request["steps"]:
        logits = outputs[request["logits"]].reshape(-1)
        # Adding Gumbel noise and taking the largest draws from the softmax.
        tokens.append(int(np.argmax(logits if random is None else logits + random.gumbel(size=logits.size))))
        inputs[request["tokens"]] = np.full_like(inputs[request["tokens"]], tokens[-1])
        start = time.perf_counter()
        (outputs,) = model.calls({"calls": [(entry, inputs)], "continues": True})
        seconds.append(time.perf_counter() - start)
    return {"tokens": tokens, "seconds": float(np.median(seconds))}


def describe(models: list[Loaded], sample: dict[str, Any]) -> dict[str, Any]:
    (model,) = models
    list(model.calls(sample))
    return model.engine.describe()


def forget(models: list[Loaded], payload: None) -> None:
    """Asked with no models, so that the worker lets go of the last ones."""


JOBS: dict[str, Callable[[list[Loaded], Any], Any]] = {
    job.__name__: job for job in (predict, observe, advance, latency, generate, describe, forget)
}
