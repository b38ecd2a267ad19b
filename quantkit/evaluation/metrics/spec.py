"""What a metric is given and what it must provide. The interval, the budget and the display are the same for all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import Notice
from quantkit.evaluation.detection.detector import Detector
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.masks import MaskForm
from quantkit.evaluation.output_parts import Key, OutputParts
from quantkit.kernels import Array
from quantkit.kernels.measures import Z_95
from quantkit.results.comparison import ChangedTranscript, Metric
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Outputs

# The samples are dealt into this many groups. More give a steadier interval, and each costs one more scoring.
GROUPS = 20
# Stands for a figure that is NaN or infinite, so that results stay valid JSON.
_WORST_FIGURE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Survey:
    """What is known of the float model before the samples run."""

    parts: OutputParts
    answers: Sequence[tuple[Sample, Outputs]]
    """The first few samples, with its outputs."""
    detector: Detector | None
    alphabet: Tokenizer | None = None


@dataclass(frozen=True, kw_only=True)
class Score:
    """One figure of both models."""

    name: str
    title: str
    output: str
    unit: str = ""
    higher_is_better: bool = True
    against_labels: bool
    """If not, the float model's answers were the truth."""
    samples: int
    left_out: int | None = None
    """By default, the samples and rows of a batch that had no label."""
    figures: Callable[[Array], tuple[float, float]]
    """The float and the quantized model's figure on some groups, which are given as GROUPS booleans.

    The n-th sample that counts belongs to group n % GROUPS.
    """
    float_at_chance: bool = False
    step: float = 0.0
    """What one more error would add, if the figure counts those."""
    warnings: tuple[Notice, ...] = ()
    changed: tuple[ChangedTranscript, ...] = ()


class Scorer(Protocol):
    """Counts one metric for one pair of models."""

    def add(self, compared: Compared) -> None:
        """Take in one sample."""

    def scores(self) -> list[Score]:
        """The figures, the main one first."""


@dataclass(frozen=True)
class MetricSpec:
    name: str
    start: Callable[[Survey], Scorer]
    """Raises QuantkitError if the metric makes no sense for the model."""
    needs_detector: bool = False
    masks: Callable[[Survey], dict[Key, MaskForm]] | None = None
    """Finds the outputs to draw as masks. Shapes alone do not tell a mask from a picture, so a metric must say so."""
    rules_out_classes: bool = True
    """Whether asking for it says that the outputs are not class scores."""
    reads_text: bool = False
    """Whether its labels are text that the model should write."""


def with_interval(score: Score, unlabelled: int = 0) -> Metric:
    """Add the paired 95% interval of the change.

    Figures such as mAP are no mean over samples, so it comes from the jackknife (Tukey, 1958): leave out each of g
    groups in turn, from both models alike. The variance of the change is g - 1 times that of those g changes.
    """
    before, after = score.figures(np.ones(GROUPS, bool))
    if not math.isfinite(after):
        after = -_WORST_FIGURE if score.higher_is_better else _WORST_FIGURE
    groups = min(GROUPS, score.samples)
    figures = [score.figures(np.arange(GROUPS) != group) for group in range(groups if groups > 1 else 0)]
    changes = [second - first for first, second in figures if math.isfinite(second - first)]
    margin = _student_95(groups - 1) * float(np.std(changes)) * math.sqrt(groups - 1) if changes else 0.0
    # The rule of three: where all samples behaved alike, 3 in this many may still behave otherwise.
    if margin <= 1e-9 * abs(after - before):
        margin = 3 * max(abs(after - before or before) / max(score.samples, 1), score.step)
    return Metric(
        name=score.name,
        output=score.output,
        float_value=before if score.against_labels else None,
        quantized_value=after,
        title=score.title,
        unit=score.unit,
        higher_is_better=score.higher_is_better,
        change=after - before,
        low=after - before - margin,
        high=after - before + margin,
        samples=score.samples,
        left_out=(unlabelled if score.left_out is None else score.left_out) if score.against_labels else 0,
        float_at_chance=score.float_at_chance,
    )


def _student_95(freedom: int) -> float:
    """Student's t for a 95% interval, by Fisher's series. It is within 1% from 5 degrees of freedom on."""
    first = (Z_95**3 + Z_95) / 4
    second = (5 * Z_95**5 + 16 * Z_95**3 + 3 * Z_95) / 96
    return Z_95 + first / freedom + second / freedom**2
