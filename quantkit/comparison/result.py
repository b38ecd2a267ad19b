"""What a comparison found."""

from dataclasses import dataclass
from typing import Any

from quantkit.diagnosis.result import Diagnosis
from quantkit.plain import plain


@dataclass(frozen=True)
class OutputError:
    name: str
    sqnr_db: float
    """Signal-to-quantization-noise ratio; 6 dB is one bit."""
    cosine: float
    max_error: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Shares are in percent. A figure is None where it does not apply, as accuracy without labels."""

    samples: int
    outputs: tuple[OutputError, ...]
    sqnr_db: float
    """Of the worst output."""
    top1_agreement: float | None = None
    float_top1: float | None = None
    quantized_top1: float | None = None
    float_top5: float | None = None
    quantized_top5: float | None = None
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float
    quantized_latency_ms: float
    runtime: str
    warnings: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    """Only with `layers=True`."""

    def to_dict(self) -> dict[str, Any]:
        return plain(self)
