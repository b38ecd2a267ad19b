"""Scores two models at their task: top-1, and the metrics that were asked for or else a detector's own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import Notice, QuantkitError
from quantkit.evaluation.classes import Classification, ClassScores
from quantkit.evaluation.detection.detector import BoxLayout
from quantkit.evaluation.detection.finding import find_detector
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared, Evaluator
from quantkit.evaluation.metrics.spec import MetricSpec, Survey, with_interval
from quantkit.evaluation.metrics.task_score import TaskScore
from quantkit.evaluation.output_parts import Key
from quantkit.results.comparison import ChangedTranscript, Metric

TOP1 = "top1"


@dataclass(frozen=True)
class TaskScores:
    metrics: tuple[Metric, ...]
    classifier: tuple[Key, ClassScores] | None
    top1: Metric | None
    """In the form of the other metrics, if there were labels of classes."""
    warnings: tuple[Notice, ...]
    changed: tuple[ChangedTranscript, ...] = ()

    @property
    def against_labels(self) -> list[Metric]:
        """The metrics that the labels served, with top-1 last."""
        found = [metric for metric in self.metrics if metric.float_value is not None]
        return [*found, self.top1] if self.top1 else found

    @property
    def main(self) -> Metric | None:
        """What `--max-drop` is about: the first that has labels, or else the first metric on its worst output."""
        if self.against_labels:
            return self.against_labels[0]
        first = [metric for metric in self.metrics if metric.name == self.metrics[0].name]
        return max(first, key=lambda metric: abs(metric.change), default=None)


class Scoring:
    """Give it to one evaluation. A metric that makes no sense for the model is refused before that starts."""

    def __init__(
        self,
        evaluator: Evaluator,
        specs: Sequence[MetricSpec],
        layout: BoxLayout | None,
        limits_drop: bool,
        alphabet: Tokenizer | None = None,
    ) -> None:
        """`limits_drop` says that a budget needs a score."""
        parts = evaluator.parts
        needs_detector = layout is not None or any(spec.needs_detector for spec in specs)
        # Labels of objects say as much as a flag does that this is a detector.
        if layout is None and (needs_detector or any(sample.has_objects for sample, _ in evaluator.survey)):
            layout = BoxLayout()
        known = [(entry.detections, entry.declared) for entry in parts.layouts]
        detector = find_detector(parts.entries, known, evaluator.survey, layout, needs_detector)
        self.survey = Survey(parts, evaluator.survey, detector, alphabet)
        self._task_score = TaskScore(self.survey, limits_drop) if detector and not specs else None
        self.classification = Classification(parts.entries)
        self.masks = next((spec.masks(self.survey) for spec in specs if spec.masks), {})
        self._specs = specs
        self._scorers = [spec.start(self.survey) for spec in specs]
        self._unlabelled: Counter[int] = Counter()
        """How many samples of each entry point had no label."""
        self._labelled: set[int] = set()

    def add(self, compared: Compared) -> None:
        self._unlabelled[compared.sample.entry] += sum(compared.sample.missing_labels)
        self._labelled |= {compared.sample.entry} if compared.sample.labelled else set()
        self.classification.add(compared)
        for scorer in self._scorers:
            scorer.add(compared)
        if self._task_score:
            self._task_score.add(compared)

    def results(self) -> TaskScores:
        by_spec = [scorer.scores() for scorer in self._scorers]
        scores = [score for found in by_spec for score in found]
        scores += self._task_score.scores() if self._task_score else []
        telling = [s for spec, found in zip(self._specs, by_spec, strict=True) if spec.rules_out_classes for s in found]
        classifier = self.classification.classifier()
        # Labels of classes that such a metric could not use still say that the model is a classifier.
        if classifier and telling and (not classifier[1].change or any(score.against_labels for score in telling)):
            classifier = None
        if classifier and self._holds_something_else(*classifier):
            classifier = None
        warnings = list(dict.fromkeys(warning for score in scores for warning in score.warnings))
        warnings += self._task_score.warnings if self._task_score else []
        if classifier:
            warnings += classifier[1].label_warnings()
        top1 = self._top1(*classifier) if classifier else None
        unlabelled = sum(self._unlabelled[entry] for entry in self._labelled)
        metrics = tuple(with_interval(score, unlabelled) for score in scores)
        changed = next((score.changed for score in scores if score.changed), ())
        return TaskScores(metrics, classifier, top1, tuple(warnings), changed)

    def _holds_something_else(self, key: Key, scores: ClassScores) -> bool:
        """An embedding's largest value means nothing. Labels overrule a task that was only a guess."""
        answer = self.survey.parts.answer_of(key)
        return (
            answer is not None and answer.task not in ("classes", "tokens") and bool(answer.parts or not scores.change)
        )

    def _top1(self, key: Key, scores: ClassScores) -> Metric | None:
        if (change := scores.change) is None:
            return None
        figures = scores.figures()
        return Metric(
            name=TOP1,
            output=self.survey.parts.name(key),
            float_value=figures["float_top1"],
            quantized_value=figures["quantized_top1"],
            title="Top-1",
            unit="%",
            change=change.points,
            low=change.low,
            high=change.high,
            samples=scores.counts.labelled,
            left_out=self._unlabelled[key[0]],
            float_at_chance=scores.float_at_chance,
        )


def require_values(errors: Errors) -> None:
    """Refuse to judge a model whose reference gave nothing to hold it against."""
    total = errors.measured_total
    judged = errors.parts.judged
    if (total.values + total.other_shape)[judged].any():
        return
    if errors.float_not_finite[:, judged].any():
        raise QuantkitError(
            f"The float model gives NaN or infinity for every value on all {len(errors)} samples, so there is nothing "
            "to compare with. Check the samples' preprocessing and range, and the float model itself."
        )
    raise QuantkitError("There is nothing to compare: the samples reach no numeric output that has any values.")
