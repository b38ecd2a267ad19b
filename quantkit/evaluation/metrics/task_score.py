"""The score that a detector gets unasked, once its photos turn out to have labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.average_precision import BOX_MAP, MASK_MAP, OKS_MAP
from quantkit.evaluation.metrics.spec import MetricSpec, Score, Scorer, Survey

_UNDECODED = (
    "The model's boxes still need decoding, since many have a negative size. Export it with the decoding, or give "
    "your own function as `metric` in Python."
)


class TaskScore:
    """Mask mAP or OKS mAP where the model has masks or poses, and then box mAP.

    Nobody asked for these, so one that cannot be had is skipped with a warning. If a budget `is_set` on the score, it
    is an error to have none.
    """

    def __init__(self, survey: Survey, is_set: bool) -> None:
        assert survey.detector
        self._survey = survey
        self._detector = survey.detector
        self._is_set = is_set
        own = [MASK_MAP] if self._detector.prototypes else [OKS_MAP] if self._detector.key_points else []
        self._specs = [*own, BOX_MAP]
        self._scorers: dict[MetricSpec, Scorer] = {}
        self._skipped: dict[str, list[str]] = {}
        """The names of the metrics, by cause."""
        self._photos = 0

    def add(self, compared: Compared) -> None:
        self._photos += len(compared.sample.photos)
        if not compared.sample.has_objects:
            return
        for spec in tuple(self._specs):
            with self._skipping(spec):
                if not self._detector.has_sizes:
                    raise QuantkitError(_UNDECODED)
                if spec not in self._scorers:
                    self._scorers[spec] = spec.start(self._survey)
                self._scorers[spec].add(compared)

    def scores(self) -> list[Score]:
        found = []
        for spec, scorer in tuple(self._scorers.items()):
            with self._skipping(spec):
                found += scorer.scores()
        return [replace(score, left_out=self._photos - score.samples) for score in found]

    @property
    def warnings(self) -> list[Notice]:
        """Complete once the scores are."""
        return [
            Notice(Kind.NOT_CHECKED, f"The task's score ({', '.join(names)}) was skipped. {cause}")
            for cause, names in self._skipped.items()
        ]

    @contextmanager
    def _skipping(self, spec: MetricSpec) -> Iterator[None]:
        try:
            yield
        except QuantkitError as error:
            self._specs.remove(spec)
            self._scorers.pop(spec, None)
            if self._is_set and not self._specs:
                raise
            self._skipped.setdefault(" ".join(error.args), []).append(spec.name)
