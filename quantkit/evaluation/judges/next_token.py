"""Judges a language model by its next token: the KL divergence from the float model's, perplexity and agreement."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from quantkit.errors import Kind, Notice, QuantkitError, merged
from quantkit.evaluation import closeness
from quantkit.evaluation.answers.outputs import comparable
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared, Evaluator, FindParts
from quantkit.evaluation.judges.judge import Evidence, Judge, Question
from quantkit.evaluation.measures import DAMAGED_DB, Answer, Calls, Gauge, Tally
from quantkit.evaluation.output_parts import OutputParts
from quantkit.evaluation.outputs import Likeness
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.divergence import divergence_sums, divergences, log_probabilities
from quantkit.kernels.measures import WORST_RATIO, ErrorSums, error_sums
from quantkit.plan.advice import TUNE, Adviser
from quantkit.results.comparison import OutputError
from quantkit.runtime.program import Program

# Perplexity grows by a factor of about exp(KL): by two thirds at this mark, and by 5% where a model counts as close.
_DIVERGENCE = Gauge(name="kl", title="KL divergence of the next token", damaged=0.5)
# exp() of more would overflow, and a perplexity of e ** 50 says the same.
_MAX_SURPRISE = 50.0
# A blind guess is surprised by log(vocabulary) at each token. A working model stays well under this share of that.
_NEAR_CHANCE = 0.75
LONG_WINDOW = "a window as long as the caches"
"""The name of such a sample."""


@dataclass
class Steps:
    """Counts over rows of logits, each of which is one step of a text."""

    reference: Program
    name: str = ""
    positions: int = 0
    agreeing: int = 0
    logits: ErrorSums = ErrorSums()  # noqa: RUF009
    likeness: Likeness = field(default_factory=Likeness)
    divergences: list[Array] = field(default_factory=list)
    """For each sample."""

    def add(self, compared: Compared, count: int) -> tuple[Array, Array]:
        """Takes in a sample's last rows, and returns them for both models."""
        sample = compared.sample
        entry = self.reference.entries[sample.entry]
        assert entry.logits is not None
        calls = [number for number, call in enumerate(sample.calls) if call.entry == sample.entry]
        expected, actual = (
            _rows([outputs[number][entry.logits] for number in calls])[-count:]
            for outputs in (compared.expected, compared.actual)
        )
        self.name = entry.outputs[entry.logits].name
        self.positions += len(expected)
        self.agreeing += int((expected.argmax(axis=1) == actual.argmax(axis=1)).sum())
        self.logits = ErrorSums(*np.add(self.logits, error_sums(expected, actual)).tolist())
        self.likeness.add(expected, actual)
        self.divergences.append(np.nan_to_num(divergences(expected, actual), nan=WORST_RATIO, posinf=WORST_RATIO))
        return expected, actual

    def figures(self, errors: Errors) -> dict[str, Any]:
        """By the names of Comparison's fields."""
        logits, losses = self.logits, errors.by_task
        output = OutputError(self.name, logits.sqnr_db, self.likeness.cosine(logits), self.likeness.largest_error)
        return {
            "outputs": (replace(output, sqnr_low_db=errors.by_sqnr.low_db),),
            "sqnr_db": output.sqnr_db,
            "kl": WORST_RATIO if logits.not_finite else float(losses.means[losses.worst]),
            "kl_p99": _summary(self.divergences, lambda values: np.percentile(values, 99)),
            "tokens": self.positions,
            "top1_agreement": 100 * self.agreeing / self.positions,
        }


@dataclass
class _NextTokens:
    """Counts over the last rows of logits of each sample, whose label holds the token that follows each, or -1."""

    steps: Steps
    vocabulary: int = 0
    followed: int = 0
    """How many of the positions have a known next token."""
    float_surprise: float = 0.0
    quantized_surprise: float = 0.0
    long: list[Array] = field(default_factory=list)
    """The divergences of the long windows."""

    def add(self, compared: Compared) -> None:
        following = compared.sample.label
        assert following is not None
        expected, actual = self.steps.add(compared, len(following))
        self.vocabulary = expected.shape[1]
        self.followed += int((following >= 0).sum())
        self.float_surprise += _surprise(expected, following)
        self.quantized_surprise += _surprise(actual, following)
        self.long += self.steps.divergences[-1:] * (compared.sample.name == LONG_WINDOW)

    @property
    def float_perplexity(self) -> float:
        return math.exp(self.float_surprise / self.followed)

    @property
    def float_near_chance(self) -> bool:
        return self.float_perplexity > self.vocabulary**_NEAR_CHANCE


def _rows(logits: list[Array]) -> Array:
    return np.concatenate([value.reshape(-1, value.shape[-1]) for value in logits])


def _surprise(logits: Array, following: Array) -> float:
    """The sum of -log p over the tokens that really came next."""
    surprises = -log_probabilities(logits)[np.arange(len(following)), following][following >= 0]
    return float(np.fmin(surprises, _MAX_SURPRISE).sum(dtype=np.float64))


def parts_by(gauge: Gauge, graph: Model, task: str | None, trusts_labels: bool) -> FindParts:
    if task not in (None, "tokens"):
        raise QuantkitError(f"A model that writes text is judged by its tokens, not as --task {task}. Leave that out.")
    return partial(_logits, gauge)


def _logits(gauge: Gauge, evaluator: Evaluator) -> OutputParts:
    """No other output counts."""
    entries = evaluator.reference.entries
    keys = [(number, entry.logits) for number, entry in enumerate(entries) if entry.logits is not None]
    parts = OutputParts(entries, only=keys)
    parts.answers = [
        Answer(
            task="tokens",
            entry=number,
            places=(place,),
            output=entries[number].outputs[place].name,
            parts=frozenset(parts.of_output[number, place]),
            gauges=(gauge,),
            tally=partial(_tally, place),
        )
        for number, place in keys
    ]
    return parts


def _tally(place: int, expected: Calls, actual: Calls) -> Tally:
    sums = [divergence_sums(wanted, got) for wanted, got in comparable(place, expected, actual)]
    return ((sum(one.noise for one in sums), sum(one.values for one in sums)),)


def damage_mark(gauge: Gauge, accepted: float | None) -> float:
    """In dB. A divergence that the user accepts is no damage."""
    return DAMAGED_DB if accepted is None else min(DAMAGED_DB, gauge.decibels(accepted))


def _examine(evaluator: Evaluator, candidate: Model | Program, question: Question) -> Evidence:
    tokens = _NextTokens(Steps(evaluator.reference))
    evaluation = evaluator.evaluate(candidate, [tokens], "Comparing")
    errors = evaluation.errors
    losses = errors.by_task
    figures = tokens.steps.figures(errors)
    divergence = figures["kl"]
    mark_db = damage_mark(_DIVERGENCE, question.budget.max_kl)
    is_far = bool(losses.surely_under(DAMAGED_DB))
    return Evidence(
        errors=errors,
        size_bytes=evaluation.size_bytes,
        damage=(f"the KL divergence is {divergence:.3g}",) if losses.surely_under(mark_db) else (),
        no_grounds=("the float model is near chance on this text",) if tokens.float_near_chance else (),
        room_db=losses.db - mark_db,
        figures={
            **figures,
            "long_kl": _summary(tokens.long, np.mean),
            "float_at_chance": tokens.float_near_chance,
            "float_perplexity": tokens.float_perplexity,
            "quantized_perplexity": math.exp(tokens.quantized_surprise / tokens.followed),
            **closeness.task_figures(losses, is_far, errors.by_sqnr.low_db),
        },
        warnings=(*_warnings(divergence, is_far, tokens, question.adviser), *merged(closeness.doubts(losses))),
    )


def _summary(divergences: list[Array], function: Callable[[Array], Any]) -> float | None:
    values = np.concatenate([np.zeros(0), *divergences])
    return max(float(function(values)), 0.0) if values.size else None


def _warnings(divergence: float, is_far: bool, tokens: _NextTokens, adviser: Adviser) -> Iterator[Notice]:
    if tokens.float_near_chance:
        yield Notice(
            Kind.NO_GROUNDS,
            f"The FLOAT model is near chance on this text: its perplexity is {tokens.float_perplexity:,.0f}, with "
            f"{tokens.vocabulary:,} tokens to choose from. These figures then say little. Check that the "
            "tokenizer is the model's own, and that the float model was converted correctly.",
        )
    if tokens.steps.logits.not_finite:
        yield Notice(Kind.DAMAGE, "The logits were NaN or infinite in the quantized model only.")
    elif is_far:
        advice = adviser.advice({"block_size": 32}, {"weight_bits": 8}, f"{TUNE} with a limit on the divergence")
        text = f"The quantized model is FAR FROM the float model: the KL divergence is {divergence:.3g}.{advice}"
        yield Notice(Kind.DAMAGE, text)


JUDGE = Judge(
    suits=lambda program: any(entry.logits is not None for entry in program.entries),
    specificity=1,
    parts=partial(parts_by, _DIVERGENCE),
    examine=_examine,
    budgets=frozenset(["max_kl"]),
    other_budgets="A language model on text is judged by the KL divergence of its next token. "
    "Use --max-kl, and not --min-sqnr, --max-drop or --metric.",
)
