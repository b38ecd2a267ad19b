"""What a diagnosis found."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Distribution:
    """A histogram with even bins from the smallest value to the largest."""

    low: float
    """The left end of the first bin."""
    high: float
    """The right end of the last bin."""
    counts: tuple[int, ...]
    """How many of the sampled values lie in each bin."""


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """An op's output, or a model input. Shares are in percent; a figure is None where it does not apply."""

    at: str
    """The op's address in the float file, which a recipe's rules can use; empty for an input."""
    type: str
    """INPUT for a model input."""
    name: str
    """Of the tensor."""
    precision: str
    """float, or the name of a scheme."""
    sqnr_db: float
    """With all the error that has built up so far."""
    own_sqnr_db: float | None
    """With only the error that this layer adds."""
    clipped: float | None
    """The share of values outside `range`, of those that the next ops can tell apart."""
    range_used: float | None
    """The share of `range` that the middle 99.8% of the values span."""
    range: tuple[float, float] | None
    """The real values that the integers cover."""
    histogram: Distribution = field(repr=False)
    """Of the float model's values, in the units of `range`."""
    _addresses: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Sensitivity:
    """A group of ops that share a scale. Each figure is the worst output's SQNR with nothing else quantized."""

    at: tuple[str, ...]
    """The addresses of its ops."""
    type: str
    """With `name`, its first layer in `Diagnosis.layers`."""
    name: str
    """Of that first layer."""
    sqnr_db: float
    """With its weights and its activations quantized."""
    weights_sqnr_db: float | None
    """With only its weights quantized; None if they are not, or were not measured."""
    activations_sqnr_db: float | None
    """The same for its activations."""
    cause: str = ""
    """outliers, uneven channels, shared scale, too few samples, few bits or wrong weights; only for the worst few."""
    explanation: str = ""
    """What was measured, in a sentence."""
    remedy: str = ""
    """A flag to give, or a rule to paste into a recipe."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Where a quantized model loses accuracy, and why."""

    samples: int
    """How many it was made on."""
    layers: tuple[LayerError, ...] = field(repr=False)
    """In the order that they run."""
    sensitivities: tuple[Sensitivity, ...] = field(repr=False)
    """The most harmful first."""
    unmatched: int
    """How many of the float model's layers could not be found in the quantized one."""
    unranked: int = 0
    """How many groups of ops are not in `sensitivities`, since the work did not stretch to measuring each alone."""
