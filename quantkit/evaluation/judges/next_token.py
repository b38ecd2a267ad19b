"""Judges a language model by its next token: the KL divergence from the float model's, perplexity and agreement."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from quantkit.errors import Kind, Notice
from quantkit.evaluation.evaluator import Compared, Evaluator
from quantkit.evaluation.judges.judge import Evidence, Judge, Question
from quantkit.evaluation.output_parts import OutputParts
from quantkit.evaluation.outputs import Likeness
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.divergence import divergence_sums, log_probabilities
from quantkit.kernels.measures import ErrorSums, decibels, error_sums
from quantkit.plan.advice import TUNE, Adviser
from quantkit.results.comparison import Card, Closeness, OutputError
from quantkit.runtime.program import Program

# Perplexity grows by a factor of about exp(KL): by 5% at the first of these, and by two thirds at the second.
_CLOSE_KL = 0.05
_FAR_KL = 0.5
# exp() of more would overflow, and a perplexity of e ** 50 says the same.
_MAX_SURPRISE = 50.0
# A blind guess is surprised by log(vocabulary) at each token. A working model stays well under this share of that.
_NEAR_CHANCE = 0.75


@dataclass
class _NextTokens:
    """Counts over the last rows of logits of each sample, whose label holds the token that follows each, or -1."""

    reference: Program
    name: str = ""
    vocabulary: int = 0
    positions: int = 0
    agreeing: int = 0
    followed: int = 0
    """How many of the positions have a known next token."""
    float_surprise: float = 0.0
    quantized_surprise: float = 0.0
    logits: ErrorSums = ErrorSums()  # noqa: RUF009
    likeness: Likeness = field(default_factory=Likeness)

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        entry = self.reference.entries[sample.entry]
        following = sample.label
        assert entry.logits is not None and following is not None
        calls = [number for number, call in enumerate(sample.calls) if call.entry == sample.entry]
        expected, actual = (
            _rows([outputs[number][entry.logits] for number in calls])[-len(following) :]
            for outputs in (compared.expected, compared.actual)
        )
        self.name = entry.outputs[entry.logits].name
        self.vocabulary = expected.shape[1]
        self.positions += len(expected)
        self.agreeing += int((expected.argmax(axis=1) == actual.argmax(axis=1)).sum())
        self.followed += int((following >= 0).sum())
        self.float_surprise += _surprise(expected, following)
        self.quantized_surprise += _surprise(actual, following)
        self.logits = ErrorSums(*np.add(self.logits, error_sums(expected, actual)).tolist())
        self.likeness.add(expected, actual)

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


def _logits(evaluator: Evaluator) -> OutputParts:
    """The noise ratio of the logits is their KL divergence, and no other output counts."""
    entries = evaluator.reference.entries
    places = ((number, entry.logits) for number, entry in enumerate(entries))
    return OutputParts(
        entries, losses={(number, place): divergence_sums for number, place in places if place is not None}
    )


def _examine(evaluator: Evaluator, candidate: Model | Program, question: Question) -> Evidence:
    tokens = _NextTokens(evaluator.reference)
    evaluation = evaluator.evaluate(candidate, [tokens], "Comparing")
    errors = evaluation.errors
    divergence = errors.mean_ratio
    room_db = errors.sqnr_db - min(decibels(_FAR_KL), question.budget.accepted_db)
    logits = tokens.logits
    output = OutputError(tokens.name, logits.sqnr_db, tokens.likeness.cosine(logits), tokens.likeness.largest_error)
    return Evidence(
        errors=errors,
        size_bytes=evaluation.size_bytes,
        damage=(f"the KL divergence is {divergence:.2f}",) if room_db < 0 else (),
        no_grounds=("the float model is near chance on this text",) if tokens.float_near_chance else (),
        room_db=room_db,
        figures={
            "outputs": (output,),
            "sqnr_db": output.sqnr_db,
            "kl": divergence,
            "far": divergence > _FAR_KL,
            "float_at_chance": tokens.float_near_chance,
            "tokens": tokens.positions,
            "top1_agreement": 100 * tokens.agreeing / tokens.positions,
            "float_perplexity": tokens.float_perplexity,
            "quantized_perplexity": math.exp(tokens.quantized_surprise / tokens.followed),
            "_closeness": _closeness(divergence),
        },
        warnings=tuple(_warnings(divergence, tokens, question.adviser)),
    )


def _closeness(divergence: float) -> Closeness:
    is_close = divergence <= _CLOSE_KL
    headline = "stays close to the float model's" if is_close else "follows the float model's, with some loss"
    return Closeness(
        is_close,
        f"The next token {headline}",
        f"The KL divergence of the next token is {divergence:.3f}.",
        Card("KL divergence", f"{divergence:.3f}", "of the next token"),
    )


def _warnings(divergence: float, tokens: _NextTokens, adviser: Adviser) -> Iterator[Notice]:
    if tokens.float_near_chance:
        yield Notice(
            Kind.NO_GROUNDS,
            f"The FLOAT model is near chance on this text: its perplexity is {tokens.float_perplexity:,.0f}, with "
            f"{tokens.vocabulary:,} tokens to choose from. These figures then say little. Check that the "
            "tokenizer is the model's own, and that the float model was converted correctly.",
        )
    if tokens.logits.not_finite:
        yield Notice(Kind.DAMAGE, "The logits were NaN or infinite in the quantized model only.")
    elif divergence > _FAR_KL:
        advice = adviser.advice({"block_size": 32}, {"weight_bits": 8}, f"{TUNE} with a limit on the divergence")
        text = f"The quantized model is FAR FROM the float model: the KL divergence is {divergence:.2f}.{advice}"
        yield Notice(Kind.DAMAGE, text)


JUDGE = Judge(
    suits=lambda program: any(entry.logits is not None for entry in program.entries),
    specificity=1,
    parts=lambda graph: _logits,
    examine=_examine,
    budgets=frozenset(["max_kl"]),
    other_budgets="A language model on text is judged by the KL divergence of its next token. "
    "Use --max-kl, and not --min-sqnr, --max-drop or --metric.",
)
