"""What a comparison found."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from quantkit.kernels import Array
from quantkit.results.base import Result
from quantkit.results.diagnosis import Diagnosis
from quantkit.results.language import Continuation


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
    """A measure of the task, for both models."""

    name: str
    output: str
    """Empty for your own function, which gets all outputs."""
    float_value: float | None
    """None if no labels fit, so that the quantized model was measured against the float one."""
    quantized_value: float
    title: str = ""
    unit: str = ""
    """% or empty."""
    higher_is_better: bool = True
    change: float = 0.0
    """Quantized minus float. Without labels, the float model counts as perfect."""
    low: float = 0.0
    """With `high`, the paired 95% confidence interval of the change."""
    high: float = 0.0
    samples: int = 0
    """How many were scored. For boxes and masks, each photo of a batch counts."""
    left_out: int = 0
    """How many photos had no label."""
    float_at_chance: bool = False
    """Whether the float model does no better on the labels than guessing would."""

    def value_text(self, value: float | None) -> str:
        """One model's figure, with its unit."""
        if value is None:
            return ""
        return f"{value:.2f}%" if self.unit == "%" else f"{value:.4g}"

    def amount_text(self, amount: float, signed: bool = False) -> str:
        """A difference between two figures."""
        sign = "+" if signed else ""
        return f"{amount:{sign}.2f} points" if self.unit == "%" else f"{amount:{sign}.3g}"

    def interval_text(self) -> str:
        form = "+.2f" if self.unit == "%" else "+.3g"
        return f"{self.low:{form}} to {self.high:{form}}"


@dataclass(frozen=True, kw_only=True)
class DetectionAgreement:
    """A detector's two sets of detections, counting those with a score of 0.25 or more. It needs no labels."""

    layout: str
    """How the outputs were read, in the words of --box-layout."""
    float_detections: int
    matched: float | None
    """The share of those that the quantized model has too, with the same class and an IoU of 0.5 or more."""
    lost: int
    """How many only the float model has."""
    gained: int


@dataclass(frozen=True)
class DrawnBox:
    """A detection for the report. Its edges are shares of the input's width and height."""

    left: float
    top: float
    right: float
    bottom: float
    _: KW_ONLY
    score: float
    class_index: int
    class_name: str
    alone: bool
    """Whether the other model lacks it."""


@dataclass(frozen=True, kw_only=True)
class ChangedSample:
    name: str
    output: str
    sqnr_db: float
    """Its error against the output's mean signal over all samples, so that a quiet sample is not ranked worst."""
    label: int | None = None
    float_class: int | None = None
    quantized_class: int | None = None
    lost: int | None = None
    """For a detector: how many detections only the float model has."""
    gained: int | None = None
    changed_pixels: float | None = None
    """With --metric iou: the share of pixels whose class changed."""
    _boxes: tuple[tuple[DrawnBox, ...], tuple[DrawnBox, ...]] | None = field(default=None, repr=False, compare=False)
    _masks: tuple[Array, Array] | None = field(default=None, repr=False, compare=False)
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
    far: bool = False
    """Whether anything shows the model to be damaged: low SQNR, lost variation or changed answers. See `warnings`."""
    float_at_chance: bool = False
    """Whether the float model does no better on the labels than guessing would, so that they show no loss."""
    top1_agreement: float | None = None
    float_top1: float | None = None
    quantized_top1: float | None = None
    top1_change: AccuracyChange | None = None
    float_top5: float | None = None
    quantized_top5: float | None = None
    metrics: tuple[Metric, ...] = ()
    detections: DetectionAgreement | None = None
    """For a detector whose layout was recognized."""
    changed_most: tuple[ChangedSample, ...] = field(default=(), repr=False)
    kl: float | None = None
    """For a language model on text: the mean KL divergence of the next token from the float model's, in nats."""
    tokens: int | None = None
    """How many next tokens that is the mean of."""
    float_perplexity: float | None = None
    quantized_perplexity: float | None = None
    float_tokens_per_second: float | None = None
    quantized_tokens_per_second: float | None = None
    continuations: tuple[Continuation, ...] = field(default=(), repr=False)
    members: Mapping[str, "Comparison"] = field(default_factory=dict, repr=False)
    """For bundles of several models, each by name. `missed` and `warnings` cover all, and the rest is the first's."""
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float
    """For a language model, of one token. It is 0 if `quantize` found that model too large to load whole."""
    quantized_latency_ms: float
    runtime: str
    missed: tuple[str, ...] = ()
    """A sentence for each budget that was missed."""
    warnings: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    """Only with `layers=True`."""
