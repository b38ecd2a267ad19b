"""What the stages of a verb may ask of a model, so that none of them has to know what kind of model it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

from quantkit.algorithms.efforts import Effort
from quantkit.calibration.calibrator import Calibrator
from quantkit.data.splits import Splits
from quantkit.data.store import Subset
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.judges import judge_for
from quantkit.evaluation.judges.judge import Judge
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.notices import Notice
from quantkit.recipe import Recipe
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.runtime.sample import Sample


class SearchNeeds(NamedTuple):
    """What `tune` needs of the samples, beyond calibration."""

    validation: Any
    labelled: bool
    """Whether a budget is on a score against labels, which takes many samples."""


class SampleStream(Protocol):
    """Samples that are read once, as they are used. `used` and `warnings` are complete after that."""

    expected: int | None
    used: int
    warnings: list[Notice]

    def __iter__(self) -> Iterator[Sample]: ...


class Tryout(NamedTuple):
    """A quantized file in the forms in which verification runs it."""

    whole: Program
    """Called as its runtime calls it."""
    judged: Program
    """Its view, which is held against the float model's."""
    examined: Program
    """What the target looks at."""
    sample: Sample | None
    """For `examined`."""
    calls: tuple[Sample, ...] = ()
    """For `whole`, if the held-out samples are not."""


@dataclass(frozen=True)
class Task(ABC):
    """A float model with its data. Subclasses say how it is called, and its judge says how good an answer is."""

    source: Source
    model: Model
    """As imported, with the task's links."""
    program: Program
    """That model as a file."""
    recipe: Recipe
    runner: Runner

    efforts: ClassVar[Mapping[str, Effort]]
    """The algorithms that improve such a model."""
    tunes_activations: ClassVar[bool] = True
    """Whether a search may change the precision of activations, or only the width of weights."""
    reports_layers: ClassVar[bool] = True
    """Whether measuring each layer is quick enough for a report to do that unasked."""

    @cached_property
    def judge(self) -> Judge:
        return judge_for(self.driven(self.program, self.model))

    def evaluator(
        self, reference: Program, graph: Model, samples: Iterable[Sample], count: int | None = None
    ) -> Evaluator:
        """Measures the view of any candidate by the judge's loss. `graph` is the reference's."""
        return Evaluator(self.runner, reference, samples, count, columns=self.judge.parts(graph), view=self.view)

    @abstractmethod
    def read(self, calibrator: Calibrator | None, search: SearchNeeds | None = None) -> Splits:
        """Reads the data once, and calibrates on the way. The samples are for the view."""

    @abstractmethod
    def view(self, model: Model) -> Model:
        """What is fitted and measured, for the float model or a quantized one. Its ops keep their keys and weights."""

    @abstractmethod
    def reference(self, model: Model) -> Program:
        """The float model's view as a file, which candidates are measured against. `model` is the simplified one."""

    @abstractmethod
    def tunable(self, planned: Model, simplified: Model) -> dict[str, tuple[str, ...]]:
        """The planned model's ops that a search may raise, each with the addresses that its rules then name."""

    @abstractmethod
    def driven(self, program: Program, graph: Model) -> Program:
        """A file of this model, from any tool, set up to be called as its runtime calls it."""

    @abstractmethod
    def tryout(self, program: Program, graph: Model, held: Subset) -> Tryout:
        """For a driven file that was just made."""

    @abstractmethod
    def stream(self, reference: Program, to_calibrate: bool = False) -> SampleStream:
        """Samples for driven files, of which none is kept."""

    @abstractmethod
    def to_diagnose(self, seen: Subset) -> Subset:
        """Samples for the view, given some from the stream."""

    @abstractmethod
    def speed(self, evaluator: Evaluator, quantized: Program, graph: Model, thorough: bool) -> dict[str, Any]:
        """Times the float model and a driven file, and gives those fields of their Comparison."""
