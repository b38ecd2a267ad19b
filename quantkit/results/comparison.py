"""What a comparison found."""

from dataclasses import dataclass, field

from quantkit.kernels import Array
from quantkit.results.base import Result
from quantkit.results.diagnosis import Diagnosis


@dataclass(frozen=True, kw_only=True)
class PartError:
    """Some columns of an output that joins unlike things, such as boxes and scores."""

    name: str
    """The output's name and the part's index, such as output[..., 4:85]."""
    holds: str
    """What the values are, such as boxes or scores. It is empty if that is not known."""
    axis: int
    columns: tuple[int, ...] = field(repr=False)
    """The part's indices along that axis."""
    sqnr_db: float
    variation_sqnr_db: float | None
    judged: bool
    """False for classes, and for a part that is nearly always zero on the samples. Their figures decide nothing."""


@dataclass(frozen=True)
class OutputError:
    name: str
    sqnr_db: float
    """Signal-to-quantization-noise ratio; 6 dB is one bit."""
    cosine: float
    max_error: float
    identical: float | None = None
    """For indices and booleans, whose distances mean little: the share of values that are the same."""
    variation_sqnr_db: float | None = None
    """The SQNR with the output's variation around its mean as the signal. None if the float output is constant."""
    holds: str = ""
    """In a list of detections: boxes, scores, classes or count."""
    judged: bool = True
    """False for indices, classes and counts beside real values. Their SQNR decides nothing."""
    parts: tuple[PartError, ...] = ()
    """Empty unless the output joins unlike things."""


@dataclass(frozen=True)
class AccuracyChange:
    """Quantized minus float top-1 on the same samples, in points, with its 95% confidence interval."""

    points: float
    low: float
    high: float
    lost: int
    """How many answers only the float model got right."""
    gained: int


@dataclass(frozen=True)
class Metric:
    name: str
    output: str
    float_value: float | None
    """None if no labels fit, so that the quantized model was measured against the float one."""
    quantized_value: float


@dataclass(frozen=True, kw_only=True)
class ChangedSample:
    name: str
    output: str
    sqnr_db: float
    """Its error against the output's mean signal over all samples, so that a quiet sample is not ranked worst."""
    label: int | None = None
    float_class: int | None = None
    quantized_class: int | None = None
    _preview: Array | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """Shares are in percent. A figure is None where it does not apply, as accuracy without labels."""

    samples: int
    held_out: bool = True
    """False if these were all the calibration samples. The figures then flatter the model, and are no verdict."""
    outputs: tuple[OutputError, ...]
    sqnr_db: float
    """Of the worst output or part. Indices and booleans count only in a model that gives nothing else."""
    worst: str = ""
    """The name of that output or part, with what it holds."""
    top1_agreement: float | None = None
    float_top1: float | None = None
    quantized_top1: float | None = None
    top1_change: AccuracyChange | None = None
    float_top5: float | None = None
    quantized_top5: float | None = None
    metrics: tuple[Metric, ...] = ()
    changed_most: tuple[ChangedSample, ...] = field(default=(), repr=False)
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float
    quantized_latency_ms: float
    runtime: str
    missed: tuple[str, ...] = ()
    """A sentence for each budget that was missed."""
    warnings: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    """Only with `layers=True`."""
