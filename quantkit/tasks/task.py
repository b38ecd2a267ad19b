"""What the stages of a verb may ask of a model, so that none of them has to know what kind of model it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from quantkit.algorithms.efforts import EFFORTS, Effort
from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Observed
from quantkit.data.output_classes import OutputClasses
from quantkit.data.splits import Splits
from quantkit.data.store import Subset
from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import Notice
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.judges import judge_for
from quantkit.evaluation.judges.judge import Judge
from quantkit.evaluation.matching import with_real_values
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.recipe import Recipe
from quantkit.results.model import CacheInfo
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner


class SearchNeeds(NamedTuple):
    """What `tune` or `sweep` needs of the samples, beyond calibration."""

    validation: Any
    labelled: bool
    """Whether a budget is on a score against labels, which takes many samples."""
    only_checks: bool = False
    """If nothing is searched, calibration takes what it would for `quantize`, and the check gets all the rest."""


class SampleStream(NamedTuple):
    samples: Iterable[Sample]
    expected: int | None
    warnings: list[Notice]
    """Complete once the samples have been read."""
    notes: tuple[str, ...] = ()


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
    """A float model with its data. A subclass says how it is called, where that is not simply as its file says."""

    source: Source
    model: Model
    """As imported, with the task's links."""
    program: Program
    """That model as a file."""
    recipe: Recipe
    runner: Runner
    fits: bool
    """False if it is only compared, which takes all the samples and their labels."""

    notes: tuple[str, ...] = field(default=(), kw_only=True)
    """What was settled in choosing it, as sentences."""

    calibrates_as_it_reads: ClassVar[bool] = True
    """If not, `observe` gives the statistics."""
    tunes_activations: ClassVar[bool] = True
    """Whether a search may change the precision of activations, or only the width of weights."""
    reports_layers: ClassVar[bool] = True
    """Whether measuring each layer is quick enough for a report to do that unasked."""

    @property
    def efforts(self) -> Mapping[str, Effort]:
        """The algorithms that improve such a model."""
        return EFFORTS

    @cached_property
    def float_program(self) -> Program:
        """The float model, set up to be called as its runtime calls it."""
        return self.driven(self.program, self.model)

    @cached_property
    def judge(self) -> Judge:
        return judge_for(self.float_program)

    @property
    def alphabet(self) -> Tokenizer | None:
        """Spells the characters that the model scores for each frame, if its text is to be compared."""
        return None

    @property
    def output_classes(self) -> OutputClasses:
        """The names of the classes that the model scores."""
        return OutputClasses()

    def evaluator(
        self, reference: Program, graph: Model, samples: Iterable[Sample], count: int | None = None
    ) -> Evaluator:
        """Measures the view of any candidate by the judge's loss. `graph` is the reference's."""
        parts = self.judge.parts(graph, self.recipe.task, not self.fits)
        return Evaluator(self.runner, reference, samples, count, parts=parts, view=self.view)

    @abstractmethod
    def read(self, calibrator: Calibrator | None, search: SearchNeeds | None = None) -> Splits:
        """Reads the data once, and calibrates on the way. The samples are for the view."""

    @abstractmethod
    def stream(self) -> SampleStream:
        """Samples for driven files, of which none is kept."""

    @abstractmethod
    def speed(self, evaluator: Evaluator, quantized: Program, graph: Model, thorough: bool) -> dict[str, Any]:
        """Times the float model and a driven file, and gives those fields of their Comparison."""

    def observe(self, model: Model, samples: Splits) -> Mapping[str, Observed]:
        """The statistics of a float model, on samples that were read already."""
        return Calibrator(self.view(model), self.runner, self.program.entries).statistics(samples.kept)

    def cache_info(self, graph: Model, without: Callable[[], Model]) -> CacheInfo | None:
        """For a quantized model with caches. `without` makes the same model with no `cache` in its recipe."""
        return None

    def counterpart(self, graph: Model, recipe: Recipe) -> tuple[Model, tuple[Notice, ...]]:
        """The float model whose layers match those of one that was quantized with this recipe, and any doubt of it."""
        return self.model, ()

    def view(self, model: Model) -> Model:
        """What is fitted and measured, for the float model or a quantized one. Its ops keep their keys and weights."""
        return model

    def reference(self, model: Model) -> Program:
        """The float model's view as a file, which candidates are measured against. `model` is the simplified one."""
        return self.program

    def tunable(self, planned: Model, simplified: Model) -> dict[str, tuple[str, ...]]:
        """The planned model's ops that a search may raise, each with the addresses that its rules then name.

        A recipe knows only the source's ops. One that an algorithm made goes by those that it stands for, if any.
        """
        kinds = {op.key: op.kind for op in simplified.ops()}
        found = {}
        for op in planned.ops():
            former = dict.fromkeys(at for _, _, at in op.identities if at in kinds)
            found[op.key] = (op.key,) if kinds.get(op.key) == op.kind else tuple(former)
        return found

    def driven(self, program: Program, graph: Model) -> Program:
        """A file of this model, from any tool, set up to be called as its runtime calls it."""
        return program

    def tryout(self, program: Program, graph: Model, held: Subset) -> Tryout:
        """For a driven file that was just made."""
        return Tryout(program, program, program, with_real_values(next(iter(held)), self.program.entries))

    def to_diagnose(self, seen: Subset) -> Subset:
        """Samples for the view, given some from the stream."""
        return seen
