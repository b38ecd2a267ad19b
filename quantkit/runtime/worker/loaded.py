"""A loaded model that takes and gives real values, and keeps its state between calls."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import engines
from .deadline import Deadline


def _to_stored(value: Any, port: dict[str, Any]) -> Any:
    """Quantize real values for an integer input, as an application would."""
    if port["scale"] and value.dtype.kind == "f":
        limits = np.iinfo(port["dtype"])
        steps = np.rint(value / np.float32(port["scale"]))
        value = np.clip(steps + port["zero_point"], limits.min, limits.max)
    return value if port["dtype"] == "string" else np.asarray(value, port["dtype"])


def _to_real(value: Any, port: dict[str, Any]) -> Any:
    """Dequantize an integer output."""
    if not port["scale"]:
        return value
    return (value.astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])


def _state_key(entry: dict[str, Any], position: int) -> tuple[str, int]:
    """Fed-back inputs of one name and size are the same state in every signature, as a decoder's caches are."""
    port = entry["inputs"][position]
    return port["name"], math.prod(port["shape"])


class Loaded:
    """A program on its engine, with the outputs that wait to be fed back."""

    def __init__(self, program: dict[str, Any], deadline: Deadline, scratch: str | None) -> None:
        deadline.renew()
        self.program = program
        self.deadline = deadline
        self.engine = engines.load(program, scratch)
        self._fed_back: dict[tuple[str, int], Any] = {}
        self.has_run = False

    def calls(self, sample: dict[str, Any]) -> Iterator[list[Any]]:
        """The outputs of each call of a sample."""
        if self.has_run and not sample["continues"]:
            self.deadline.renew()
            self.engine.reset()
            self._fed_back.clear()
        self.has_run = True
        for number, values in sample["calls"]:
            yield self._call(self.program["entries"][number], values)

    def _call(self, entry: dict[str, Any], values: Any) -> list[Any]:
        """Run one entry point, with the previous call's outputs in place of the inputs that are fed back."""
        self.deadline.renew()
        sources = entry["input_sources"] or range(len(values))
        values = [values[source] for source in sources]
        for _, target in entry["feedback"]:
            if (state := self._fed_back.get(_state_key(entry, target))) is not None:
                values[target] = state.reshape(values[target].shape)
        inputs = [_to_stored(values[position], port) for position, port in enumerate(entry["inputs"])]
        stored = self.engine.run(entry, inputs)
        outputs = [_to_real(stored[position], port) for position, port in enumerate(entry["outputs"])]
        for source, target in entry["feedback"]:
            self._fed_back[_state_key(entry, target)] = outputs[source]
        return outputs
