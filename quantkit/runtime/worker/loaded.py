"""A loaded model that takes and gives real values, and keeps its state between calls."""

from __future__ import annotations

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


def _handed_over(stored: Any, output: dict[str, Any], port: dict[str, Any]) -> Any:
    """An output as a linked input takes it. Where both have one scale, that is as it is."""
    is_alike = all(output[field] == port[field] for field in ("dtype", "scale", "zero_point"))
    value = stored if is_alike else _to_stored(_to_real(stored, output), port)
    return value if value.ndim == len(port["shape"]) and -1 in port["shape_signature"] else value.reshape(port["shape"])


class Loaded:
    """A program on its engine, with the outputs that wait for a later call."""

    def __init__(self, program: dict[str, Any], deadline: Deadline, scratch: str | None) -> None:
        deadline.renew()
        self.program = program
        self.deadline = deadline
        self.engine = engines.load(program, scratch)
        self._buffers: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.has_run = False

    def calls(self, sample: dict[str, Any]) -> Iterator[list[Any]]:
        """The outputs of each call of a sample."""
        if self.has_run and not sample["continues"]:
            self.deadline.renew()
            self.engine.reset()
            self._buffers.clear()
        self.has_run = True
        for number, values in sample["calls"]:
            yield self._call(self.program["entries"][number], values, sample.get("rows"))

    def _call(self, entry: dict[str, Any], values: Any, rows: int | None) -> list[Any]:
        """Run one entry point. Of a decoder's logits only so many `rows` are for tokens, and the rest for padding."""
        self.deadline.renew()
        sources = entry["input_sources"] or range(len(values))
        inputs = [_to_stored(values[source], port) for source, port in zip(sources, entry["inputs"])]  # noqa: B905
        own_state = {buffer for _, buffer in entry["gives"]}
        for position, buffer in entry["takes"]:
            port = entry["inputs"][position]
            # A sample's own value is where state starts from, and takes the place of another signature's output.
            if buffer in self._buffers and (buffer in own_state or not inputs[position].size):
                inputs[position] = _handed_over(*self._buffers[buffer], port)
            elif not inputs[position].size:
                inputs[position] = np.full(port["shape"], port["zero_point"], port["dtype"])
        stored = self.engine.run(entry, inputs)
        for position, buffer in entry["gives"]:
            self._buffers[buffer] = stored[position], entry["outputs"][position]
        for position in entry["withheld"]:
            stored[position] = np.zeros(0, stored[position].dtype)
        if rows and entry["logits"] is not None and stored[entry["logits"]].ndim > 1:
            stored[entry["logits"]] = stored[entry["logits"]][..., :rows, :]
        return [_to_real(stored[position], port) for position, port in enumerate(entry["outputs"])]
