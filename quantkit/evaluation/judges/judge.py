"""What a way of judging answers must provide. The budgets, the verdict, the search and the report then work for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import Notice, QuantkitError
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator, FindParts
from quantkit.evaluation.scoring import TaskScores
from quantkit.graph.model import Model
from quantkit.plan.advice import Adviser
from quantkit.runtime.program import Program


@dataclass(frozen=True)
class Question:
    """What a judge is asked about one candidate."""

    budget: Budget
    adviser: Adviser
    tested_graph: Model | None = None
    """The candidate's graph, if the samples are a test set. They may then not suit the model, which is checked too."""
    alphabet: Tokenizer | None = None
    """Spells the characters that the model scores, if it has those."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one evaluation showed. Each finding is a clause, such as "y is at 3.1 dB"."""

    errors: Errors
    size_bytes: int
    ram_bytes: int | None = field(default=None, kw_only=True)
    """The arena, where that was measured."""
    damage: tuple[str, ...] = ()
    """An error that the budget accepts is no damage, however large it is."""
    no_grounds: tuple[str, ...] = ()
    """Why good figures would prove nothing."""
    room_db: float
    """How far the task's worst measure is above the mark at which it counts as damaged."""
    scores: TaskScores | None = None
    figures: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the Comparison: `outputs`, `sqnr_db`, those of `closeness.task_figures`, and any others that apply."""
    warnings: tuple[Notice, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Judge:
    suits: Callable[[Program], bool] = lambda program: False
    specificity: int = 0
    """Of the judges that suit a model, the one with the highest is taken."""
    parts: Callable[[Model, str | None, bool], FindParts]
    """What is measured on each sample: given the float graph, the user's `task`, and whether labels may be used."""
    examine: Callable[[Evaluator, Model | Program, Question], Evidence]
    """Evaluates a candidate once."""
    budgets: frozenset[str]
    """What it takes of a Budget's `on_accuracy`."""
    other_budgets: str
    """The error for any other."""
    damage_fails: bool = False
    """Whether damage fails a comparison that has no budget."""

    def check_applies(self, budget: Budget) -> None:
        if budget.on_accuracy - self.budgets:
            raise QuantkitError(self.other_budgets)
