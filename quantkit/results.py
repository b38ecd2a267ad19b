"""What quantize and inspect return."""

import mmap
from dataclasses import dataclass, field
from typing import Any

from quantkit.calibration.files import PathLike, replacing
from quantkit.calibration.running.program import Entry, Port
from quantkit.comparison.result import Comparison
from quantkit.devices.c_source import write_c_array
from quantkit.devices.result import Deployment
from quantkit.graph.model import Model
from quantkit.plain import plain
from quantkit.plan.plan import Choice
from quantkit.recipe import Recipe

_WRITE_BYTES = 1 << 24


@dataclass(frozen=True)
class PortInfo:
    """An input or output. If it has a scale, real = scale * (stored - zero_point)."""

    name: str
    signature: str | None
    dtype: str
    shape: tuple[int, ...]
    """With -1 for each axis that may change."""
    scale: float | None
    zero_point: int | None


@dataclass(frozen=True)
class OpInfo:
    at: str
    """Its address in the source file, which a recipe's rules can use."""
    type: str
    name: str
    precision: str
    """float, or the name of a scheme."""
    weight_bits: int | None
    reason: str
    """Why it is not as asked; empty if it is."""
    scale: float | None
    """Of its first output."""
    zero_point: int | None


@dataclass(frozen=True)
class Step:
    """An accuracy technique, and what it did to the error on held-out samples."""

    name: str
    kept: bool
    gain_db: float


@dataclass(frozen=True, kw_only=True)
class QuantizedModel:
    """A verified model."""

    size_bytes: int
    float_bytes: int
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    ops: tuple[OpInfo, ...] = field(repr=False)
    samples: int
    """How many were read."""
    samples_available: int | None
    steps: tuple[Step, ...]
    comparison: Comparison | None
    """On some of the calibration samples; None if there were none."""
    deployment: Deployment
    warnings: tuple[str, ...]
    recipe: Recipe
    """Given the same model and samples, it makes the same bytes."""
    _content: bytes | mmap.mmap = field(repr=False, compare=False)

    def to_bytes(self) -> bytes:
        return self._content[:]

    def save(self, path: PathLike) -> None:
        """Write the file whole, or leave what was there."""
        with replacing(path) as file:
            for start in range(0, len(self._content), _WRITE_BYTES):
                file.write(self._content[start : start + _WRITE_BYTES])

    def save_c_array(self, path: PathLike) -> None:
        """Write an aligned C source and its header. `kws.c` defines `kws_data` and `kws_size`."""
        write_c_array(self._content, path)

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def _repr_html_(self) -> str:
        from quantkit.report.rendering import notebook_cell

        return notebook_cell(self)


@dataclass(frozen=True, kw_only=True)
class Inspection:
    size_bytes: int
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    ops: tuple[OpInfo, ...] = field(repr=False)
    """As they are in the file."""
    would_stay_float: tuple[OpInfo, ...]
    """Judged from the graph alone. Samples can add to these."""
    metadata: tuple[str, ...]
    attachments: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def _repr_html_(self) -> str:
        from quantkit.report.rendering import notebook_cell

        return notebook_cell(self)


def describe_ports(entries: tuple[Entry, ...]) -> dict[str, Any]:
    def info(entry: Entry, port: Port) -> PortInfo:
        parameters = (port.scale, port.zero_point) if port.scale else (None, None)
        return PortInfo(port.name, entry.signature, port.dtype, port.shape_signature, *parameters)

    return {side: tuple(info(e, port) for e in entries for port in getattr(e, side)) for side in ("inputs", "outputs")}


def describe_ops(model: Model, choices: dict[str, Choice], names: dict[str, str] | None = None) -> tuple[OpInfo, ...]:
    found = []
    for op in model.ops():
        if choice := choices.get(op.key):
            affine = op.outputs[0].affine if op.outputs else None
            parameters = (affine.scale, affine.zero_point) if affine else (None, None)
            bits = choice.weights.bits if choice.weights else 16 if choice.precision == "float16" else None
            name = (names or {}).get(op.key, op.name)
            found.append(OpInfo(op.key, op.type, name, choice.precision, bits, choice.reason, *parameters))
    return tuple(found)
