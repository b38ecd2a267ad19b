"""A loaded model that takes and gives real values, and keeps its state between calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import engines
from .deadline import Deadline


def _to_stored(value: Any, port: dict[str, Any]) -> Any:
    if port["scale"] and value.dtype.kind == "f":
        limits = np.iinfo(port["dtype"])
        value = np.clip(np.rint(value / np.float32(port["scale"])) + port["zero_point"], limits.min, limits.max)
    return value if port["dtype"] == "string" else np.asarray(value, port["dtype"])


def _to_real(value: Any, port: dict[str, Any]) -> Any:
    if not port["scale"]:
        return value
    return (value.astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])


class Loaded:
    def __init__(self, program: dict[str, Any], deadline: Deadline) -> None:
        deadline.renew()
        self.program = program
        self.deadline = deadline
        self.engine = engines.load(program)
        self._fed_back: dict[tuple[int, int], Any] = {}
        self._used = False

    def calls(self, sample: dict[str, Any]) -> Iterator[list[Any]]:
        """The outputs of each call of a sample."""
        if self._used and not sample["continues"]:
            self.deadline.renew()
            self.engine.reset()
            self._fed_back.clear()
        self._used = True
        number = sample["entry"]
        entry = self.program["entries"][number]
        for call in sample["calls"]:
            values = [call[source] for source in entry["input_sources"]] or call
            self.deadline.renew()
            inputs = [
                _to_stored(self._fed_back.get((number, position), values[position]), port)
                for position, port in enumerate(entry["inputs"])
            ]
            stored = self.engine.run(entry, inputs)
            outputs = [_to_real(stored[position], port) for position, port in enumerate(entry["outputs"])]
            for source, target in entry["feedback"]:
                self._fed_back[number, target] = outputs[source].reshape(inputs[target].shape)
            yield outputs
