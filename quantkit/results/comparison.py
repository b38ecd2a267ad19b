"""What a comparison found."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from quantkit.errors import Notice
from quantkit.kernels import Array
from quantkit.results.base import Warned
from quantkit.results.diagnosis import Diagnosis
from quantkit.results.footprint import Footprint


@dataclass(frozen=True, kw_only=True)
class PartError:
    """Some columns of an output that joins unlike things, such as boxes and scores."""

    name: str
    """The output's name and the part's index, such as output[..., 4:85]."""
    holds: str
    """What the values are, such as boxes or scores. It is empty if that is not known."""
    axis: int
    """The output's axis along which it is divided. The batch axis is 0."""
    columns: tuple[int, ...] = field(repr=False)
    """The part's indices along that axis."""
    sqnr_db: float
    """Of this part alone."""
    sqnr_low_db: float | None
    """As for an output."""
    variation_sqnr_db: float | None
    """As for an output."""
    judged: bool
    """False for classes, and for a part that is nearly always zero on the samples. Their figures decide nothing."""


@dataclass(frozen=True)
class OutputError:
    """How close one output is to the float model's, over all samples."""

    name: str
    """The float model's name for it, after its signature's if there are several."""
    sqnr_db: float
    """Signal-to-quantization-noise ratio; 6 dB is one bit."""
    cosine: float
    """Of the angle between the two models' values."""
    max_error: float
    """The largest difference, in the output's own units."""
    identical: float | None = None
    """For indices and booleans, whose distances mean little: the share of values that are the same."""
    variation_sqnr_db: float | None = None
    """The SQNR with the output's variation around its mean as the signal. None if the float output is constant."""
    holds: str = ""
    """What a detector's output holds, if that is one thing: boxes, scores, classes or count."""
    judged: bool = True
    """False for indices, classes and counts beside real values. Their SQNR decides nothing."""
    parts: tuple[PartError, ...] = ()
    """Empty unless the output joins unlike things."""
    sqnr_low_db: float | None = None
    """The lower end of the SQNR's 95% interval. None if the samples are too few to give one."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """How well the quantized model does the task, with the float model's answers as the truth."""

    task: str
    """What the output was taken to hold, in the words of `task`."""
    name: str
    """kl, agreement, overlap, scores, box_iou, mask_iou, distance, cosine, neighbours, words or characters."""
    title: str
    """The same in words."""
    output: str
    """The output that it was taken on."""
    unit: str
    """% or empty."""
    value: float
    """The quantized model's figure."""
    low: float | None
    """The lower end of its 95% interval. None if the samples are too few to give one."""
    high: float | None
    """The upper end."""
    limit: float
    """From this figure on, a model counts as damaged."""

    def value_text(self, value: float) -> str:
        """A figure of this measure, with its unit."""
        if self.unit:
            return f"{value:.1f} dB" if self.unit == "dB" else f"{value:.2f}%"
        return f"{value:.5f}" if self.name == "cosine" else f"{value:.3g}"

    @property
    def clause(self) -> str:
        """The figure, for a sentence."""
        if self.unit == "dB":
            return f"{self.output} is at {self.value_text(self.value)}"
        return f'{self.output} has {self.value_text(self.value)} for "{self.title}"'


@dataclass(frozen=True)
class AccuracyChange:
    """Quantized minus float top-1 on the same samples, in points, with its 95% confidence interval."""

    points: float
    """The change. A loss is negative."""
    low: float
    """The lower end of the interval."""
    high: float
    """Its upper end."""
    lost: int
    """How many answers only the float model got right."""
    gained: int
    """How many only the quantized model got right."""


@dataclass(frozen=True)
class Metric:
    """A measure of the task, for both models."""

    name: str
    """mae, rmse, iou, cosine, recall, wer, cer, top1, or the name of your function. Or map, mask_map or oks_map,
    each also with 50 after it."""
    output: str
    """Empty for your own function, which gets all outputs."""
    float_value: float | None
    """None if no labels fit, so that the quantized model was measured against the float one."""
    quantized_value: float
    """The quantized model's figure."""
    title: str = ""
    """The name as people write it, such as mAP."""
    unit: str = ""
    """% or empty."""
    higher_is_better: bool = True
    """False for an error, such as mae."""
    change: float = 0.0
    """Quantized minus float. Without labels, the float model counts as perfect."""
    low: float = 0.0
    """The lower end of the paired 95% confidence interval of the change."""
    high: float = 0.0
    """Its upper end."""
    samples: int = 0
    """How many were scored. For boxes and masks, each photo of a batch counts."""
    left_out: int = 0
    """How many samples had no label."""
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
        """Both ends of the interval."""
        form = "+.2f" if self.unit == "%" else "+.3g"
        return f"{self.low:{form}} to {self.high:{form}}"


@dataclass(frozen=True, kw_only=True)
class Check:
    """One budget, and how the model did against it."""

    budget: str
    """min_sqnr (dB), max_drop (points of top-1, or the metric's units), max_kl (nats), max_ram or max_size (bytes)."""
    limit: float
    """What was asked for, in that budget's unit."""
    value: float
    """What was measured, in the same unit."""
    margin: float
    """How far chance alone could move the value, by its 95% confidence interval."""
    verdict: str
    """met, missed, or unsure when it seems met but the samples are too few to tell."""
    objection: str = ""
    """Why it is missed whatever the value: the model is damaged, or the figures prove nothing."""
    worst: str = ""
    """For min_sqnr: the output or part that has this value."""
    metric: Metric | None = None
    """For max_drop: both models' figures, and the interval of the change."""


@dataclass(frozen=True, kw_only=True)
class DetectionAgreement:
    """A detector's two sets of detections, counting those with a score of 0.25 or more. It needs no labels."""

    layout: str
    """How the outputs were read, in the words of --box-layout."""
    float_detections: int
    """How many the float model has."""
    matched: float | None
    """The share of those that the quantized model has too, with the same class and an IoU of 0.5 or more.

    Its own score may be as low as 0.125.
    """
    lost: int
    """How many only the float model has."""
    gained: int
    """How many only the quantized model has."""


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
    corners: tuple[tuple[float, float], ...] = ()
    """Of an oriented box, as such shares."""
    points: tuple[tuple[int, float, float], ...] = ()
    """The key points that it is confident of: each one's number, and where it lies."""


@dataclass(frozen=True, kw_only=True)
class ChangedSample:
    """One of the samples whose outputs changed most."""

    name: str
    """Its file, or its position in the data."""
    output: str
    """The output where it changed most."""
    sqnr_db: float
    """Its error against the output's mean signal over all samples, so that a quiet sample is not ranked worst."""
    label: int | None = None
    """Its class by the labels."""
    float_class: int | None = None
    """The class that the float model chose."""
    quantized_class: int | None = None
    """The class that the quantized model chose."""
    lost: int | None = None
    """For a detector: how many detections only the float model has."""
    gained: int | None = None
    """How many only the quantized model has."""
    changed_pixels: float | None = None
    """With --metric iou: the share of pixels whose class changed."""
    _boxes: tuple[tuple[DrawnBox, ...], tuple[DrawnBox, ...]] | None = field(default=None, repr=False, compare=False)
    _masks: tuple[Array, Array] | None = field(default=None, repr=False, compare=False)
    _preview: Array | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Continuation:
    """What each model writes after a prompt, always taking its likeliest token."""

    prompt: str
    float_text: str | None
    """None if the float model was too large to be loaded whole."""
    quantized_text: str


@dataclass(frozen=True, kw_only=True)
class ChangedTranscript:
    """A sample for which the two models write different words."""

    name: str
    """Its file, or its position in the data."""
    label: str | None
    """What should be written, if the labels say that."""
    float_text: str
    """What the float model wrote."""
    quantized_text: str
    """What the quantized model wrote."""
    changed_words: int
    """How many were replaced, dropped or added."""
    fault: str
    """For an encoder-decoder: stops early, repeats itself, or empty."""
    _pieces: tuple[tuple[str, str], ...] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Latency:
    """The median time of one call of a signature, on one thread of this computer."""

    signature: str
    """Its name."""
    float_ms: float
    """In the float model."""
    quantized_ms: float
    """In the quantized model."""


@dataclass(frozen=True, kw_only=True)
class Comparison(Warned):
    """Shares are in percent. A figure is None where it does not apply, as accuracy without labels."""

    samples: int
    """How many were compared."""
    held_out: bool = True
    """False if these samples also set the ranges. The figures then flatter the model, and are no verdict."""
    outputs: tuple[OutputError, ...]
    """The error of each output, and of its parts."""
    sqnr_db: float
    """Of the worst output or part. Indices and booleans count only in a model that gives nothing else."""
    sqnr_low_db: float | None = None
    """The lower end of its 95% interval, which allows for rare hard samples. None if the samples are too few."""
    worst: str = ""
    """The name of that output or part, with what it holds."""
    task: str = "signal"
    """What the outputs were taken to hold: classes, ranking, detections, masks, keypoints, embedding, tokens or
    signal. If they hold several things, `measures` names each."""
    measures: tuple[Measure, ...] = ()
    """The task's own measures, which need no labels. A plain signal has none, and goes by its SQNR."""
    verdict: str = "unsure"
    """By those measures and their intervals: close, noisy, damaged, or unsure if the samples are too few to tell."""
    far: bool = False
    """Whether the verdict is that the model is damaged. `warnings` has the cause."""
    float_at_chance: bool = False
    """Whether the float model does no better on the labels than guessing would, so that they show no loss."""
    top1_agreement: float | None = None
    """How often both models choose the same class. It needs no labels, and an embedding has none."""
    float_top1: float | None = None
    """The float model's accuracy against the labels."""
    quantized_top1: float | None = None
    """The quantized model's."""
    top1_change: AccuracyChange | None = None
    """Their difference, with its confidence interval."""
    float_top5: float | None = None
    """How often the label is among the float model's five highest scores."""
    quantized_top5: float | None = None
    """The same for the quantized model."""
    metrics: tuple[Metric, ...] = ()
    """Those that `metric` asked for. Without any, a detector with labels gets its task's own, the main one first."""
    detections: DetectionAgreement | None = None
    """For a detector whose layout was recognized."""
    changed_most: tuple[ChangedSample, ...] = field(default=(), repr=False)
    """Up to eight samples: those whose class or objects changed, then those with the largest error."""
    changed_transcripts: tuple[ChangedTranscript, ...] = field(default=(), repr=False)
    """Up to 50 samples: any whose text broke off or repeats itself, then those with the most changed words."""
    kl: float | None = None
    """For a model that writes text: the mean KL divergence of the next token from the float model's, in nats."""
    kl_p99: float | None = None
    """The divergence that only one token in a hundred exceeds."""
    tokens: int | None = None
    """How many next tokens those are taken over."""
    worst_step: int | None = None
    """For an encoder-decoder: the position, from 0, at which the samples' median divergence is highest."""
    worst_step_kl: float | None = None
    """That median."""
    stopped_early: int | None = None
    """For how many samples its own text lacks a third of the float model's tokens."""
    repeating: int | None = None
    """For how many it repeats itself, where the float model's does not."""
    long_kl: float | None = None
    """The mean divergence at the end of windows that are as long as the caches. None if all windows are, or if the
    float model was too large to be loaded whole."""
    long_tokens: int | None = None
    """The length of those windows."""
    same_tokens: float | None = None
    """When each model writes its own answer: for how many tokens the two stay the same, on average."""
    answer_tokens: float | None = None
    """The mean length of the float model's answers, which is the most that `same_tokens` can be."""
    float_perplexity: float | None = None
    """For a language model: the float model's perplexity on the text."""
    quantized_perplexity: float | None = None
    """The quantized model's."""
    float_tokens_per_second: float | None = None
    """How fast the float model writes, on one thread of this computer."""
    quantized_tokens_per_second: float | None = None
    """How fast the quantized model does."""
    continuations: tuple[Continuation, ...] = field(default=(), repr=False)
    """What both models wrote after a few prompts."""
    members: Mapping[str, "Comparison"] = field(default_factory=dict, repr=False)
    """For bundles of several models, each by name. `missed` and `warnings` cover all, and the rest is the first's."""
    float_bytes: int
    """The size of the float model's file."""
    quantized_bytes: int
    """The size of the quantized model's file."""
    float_latency_ms: float
    """The median time of one call, or of a language model's token. It is 0 if that model was too large to load."""
    quantized_latency_ms: float
    """The median time of one call on one thread of this computer."""
    latencies: tuple[Latency, ...] = ()
    """Of each signature that the samples call, if they call several."""
    runtime: str
    """Where the quantized model ran."""
    arena_bytes: int | None = None
    """From `compare` on micro: the smallest arena that the quantized model loads in, on this computer."""
    footprint: Footprint | None = field(default=None, repr=False)
    """From `compare` on micro: the quantized model's totals, and its peak of RAM."""
    checks: tuple[Check, ...] = ()
    """One for each budget of accuracy that was given."""
    missed: tuple[str, ...] = ()
    """A sentence for each budget that was missed, and for the damage of an encoder-decoder."""
    warnings: tuple[Notice, ...] = ()
    """A sentence for each thing that needs attention."""
    notes: tuple[str, ...] = ()
    """What was taken from the model's metadata or from a data.yaml, as sentences."""
    diagnosis: Diagnosis | None = None
    """Only with `layers=True`."""
    _fails_without_budget: bool = field(default=False, repr=False, compare=False)
    _decisive: Measure = field(repr=False, compare=False)
    _decisive_db: float = field(default=0.0, repr=False, compare=False)
    """That measure on the scale of the SQNR, on which any two models compare."""
