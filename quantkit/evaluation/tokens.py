"""Compares two decoders by their next token: KL divergence, perplexity, agreement, speed and what they write."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Compared, Evaluator
from quantkit.evaluation.evidence import Evidence
from quantkit.evaluation.review import with_budgets
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.measures import ErrorSums, decibels, error_sums, sum_of_squares
from quantkit.language.decoder import find_decoder
from quantkit.language.decoding import Decoding, source_writer, window_tokens
from quantkit.language.divergence import FAR_KL, divergence_sums, log_probabilities
from quantkit.language.writing import Writer
from quantkit.plan.advice import TUNE, Adviser
from quantkit.results.comparison import Comparison, OutputError
from quantkit.results.language import Continuation
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner

_PROMPTS = ("The capital of France is", "Once upon a time, there was", "To make a cup of tea, first")
_CONTINUATION_TOKENS = 16
# Each token reads every weight, which takes seconds once they do not fit in memory. So `quantize` stops at this size.
_LARGEST_FLOAT_WRITER = 1 << 30
# The window and the file's own signatures round the same activations, apart from values that lie near a tie.
_CHECKED_STEPS = 8
_SAME_MODEL_KL = 0.1
# exp() of more would overflow, and a perplexity of e ** 50 says the same.
_MAX_SURPRISE = 50.0
# A blind guess is surprised by log(vocabulary) at each token. A working model stays well under this share of that.
_NEAR_CHANCE = 0.75


@dataclass
class NextTokens:
    """A metric over every position that a decoder's samples give logits for."""

    reference: Program
    vocabulary: int = 0
    positions: int = 0
    agreeing: int = 0
    followed: int = 0
    """How many of the positions have a known next token."""
    float_surprise: float = 0.0
    quantized_surprise: float = 0.0
    logits: ErrorSums = ErrorSums()  # noqa: RUF009
    quantized_energy: float = 0.0
    largest_error: float = 0.0

    def add(self, compared: Compared) -> None:
        sample = compared.sample
        place = self.reference.entries[sample.entry].logits
        calls = [number for number, call in enumerate(sample.calls) if call.entry == sample.entry]
        assert place is not None
        expected = _rows([compared.expected[number][place] for number in calls])
        actual = _rows([compared.actual[number][place] for number in calls])
        if sample.label is None:
            # The window judges from the middle of its tokens on.
            tokens = window_tokens(sample)
            following = tokens[len(tokens) // 2 + 1 :][: len(expected)]
        else:
            # With no prefill signature, the first half went through decode too.
            following = sample.label
            expected = expected[-len(following) :]
            actual = actual[-len(following) :]
        self._add_rows(expected, actual, following)

    def _add_rows(self, expected: Array, actual: Array, following: Array) -> None:
        self.vocabulary = expected.shape[1]
        self.positions += len(expected)
        self.agreeing += int((expected.argmax(axis=1) == actual.argmax(axis=1)).sum())
        self.followed += len(following)
        self.float_surprise += _surprise(expected, following)
        self.quantized_surprise += _surprise(actual, following)
        self.logits = ErrorSums(*np.add(self.logits, error_sums(expected, actual)).tolist())
        finite = np.isfinite(expected) & np.isfinite(actual)
        self.quantized_energy += sum_of_squares(actual[finite])
        self.largest_error = max(self.largest_error, float(np.abs(actual[finite] - expected[finite]).max(initial=0)))

    @property
    def float_near_chance(self) -> bool:
        return self.float_surprise / self.followed > _NEAR_CHANCE * math.log(self.vocabulary)

    def evidence(self, errors: Errors, accepted_db: float) -> Evidence:
        """A divergence that the user has accepted is no damage, however high it is."""
        room_db = errors.sqnr_db - min(decibels(FAR_KL), accepted_db)
        return Evidence(
            errors=errors,
            damage=(f"the KL divergence is {errors.mean_ratio:.2f}",) if room_db < 0 else (),
            no_grounds=("the float model is near chance on this text",) if self.float_near_chance else (),
            room_db=room_db,
        )

    def output(self, name: str) -> OutputError:
        """The logits as plain numbers, for those who want them."""
        product = (self.logits.signal + self.quantized_energy - self.logits.noise) / 2
        norms = math.sqrt(self.logits.signal * self.quantized_energy)
        cosine = min(product / norms, 1.0) if norms else 0.0
        return OutputError(name=name, sqnr_db=self.logits.sqnr_db, cosine=cosine, max_error=self.largest_error)


def _rows(logits: list[Array]) -> Array:
    return np.concatenate([value.reshape(-1, value.shape[-1]) for value in logits])


def _surprise(logits: Array, following: Array) -> float:
    """The sum of -log p over the tokens that really came next."""
    surprises = -log_probabilities(logits)[np.arange(len(following)), following]
    return float(np.fmin(surprises, _MAX_SURPRISE).sum(dtype=np.float64))


def compare_decoders(
    decoding: Decoding,
    runner: Runner,
    reference: Program,
    quantized: Program,
    graph: Model,
    budget: Budget,
    adviser: Adviser,
) -> Comparison:
    """Drives both files as their runtime does. `graph` is that of the quantized one."""
    float_writer = Writer(decoding.decoder, decoding.driven(reference))
    writer = writer_of(decoding, quantized, graph)
    evaluator = Evaluator(runner, float_writer.program, decoding.samples(), len(decoding.windows))
    return _comparison(decoding, evaluator, writer.program, float_writer, writer, budget, adviser)


def measure_fitted(
    decoding: Decoding, evaluator: Evaluator, window: Program, writer: Writer, adviser: Adviser
) -> Comparison:
    """For a model that was just made. It is measured through its window, which the file must then agree with."""
    runner = evaluator.runner
    _check_window(decoding, runner, window, writer)
    if len(decoding.source.content) <= _LARGEST_FLOAT_WRITER:
        float_writer = source_writer(decoding.source, decoding.original, decoding.decoder, runner)
        return _comparison(decoding, evaluator, window, float_writer, writer, Budget(), adviser)
    comparison = _comparison(decoding, evaluator, window, None, writer, Budget(), adviser)
    note = "The float model is too large to load whole here, so it was not timed. `quantkit compare` does that."
    return replace(comparison, warnings=(*comparison.warnings, note))


def writer_of(decoding: Decoding, program: Program, graph: Model) -> Writer:
    """For another file of the same decoder."""
    decoder = find_decoder(graph)
    if decoder is None or decoder.vocabulary != decoding.decoder.vocabulary:
        raise QuantkitError(f"{program.title} is not the same decoder as {decoding.source.title}. Check the two paths.")
    return Writer(decoder, replace(program, entries=decoder.entries))


def _check_window(decoding: Decoding, runner: Runner, window: Program, writer: Writer) -> None:
    tokens = decoding.windows[0]
    driven = decoding.sample(tokens, _CHECKED_STEPS)
    assert driven.label is not None
    steps = len(driven.label)
    ((_, (by_call,)),) = runner.predict([writer.program], [driven])
    ((_, (((at_once,),),)),) = runner.predict([window], [decoding.window_sample(tokens)])
    stepwise = _rows([outputs[writer.decoder.logits] for outputs in by_call[-steps:]])
    divergence = float(divergence_sums(at_once[:steps], stepwise).noise_ratio)
    if divergence > _SAME_MODEL_KL:
        raise QuantkitError(
            f"Prefill and decode do not give the logits that were fitted and measured (KL {divergence:.2g}), so "
            "nothing was written. Quantize the model with no samples at the default effort, and please report this."
        )


def _comparison(
    decoding: Decoding,
    evaluator: Evaluator,
    candidate: Program,
    float_writer: Writer | None,
    writer: Writer,
    budget: Budget,
    adviser: Adviser,
) -> Comparison:
    tokens = NextTokens(evaluator.reference)
    errors = evaluator.evaluate(candidate, [tokens], "Comparing").errors
    divergence = errors.mean_ratio
    decoder = decoding.decoder
    output = tokens.output(decoder.entries[decoder.decode.entry].outputs[decoder.logits].name)
    prompts = _prompts(decoding)
    texts, seconds = _continued(decoding, evaluator.runner, writer, prompts)
    float_texts: list[str | None] = [None] * len(prompts)
    float_seconds = None
    if float_writer:
        float_texts[:], float_seconds = _continued(decoding, evaluator.runner, float_writer, prompts)
    continuations = tuple(map(Continuation, _PROMPTS, float_texts, texts))
    comparison = Comparison(
        samples=len(errors),
        outputs=(output,),
        sqnr_db=output.sqnr_db,
        kl=divergence,
        far=divergence > FAR_KL,
        float_at_chance=tokens.float_near_chance,
        tokens=tokens.positions,
        top1_agreement=100 * tokens.agreeing / tokens.positions,
        float_perplexity=math.exp(tokens.float_surprise / tokens.followed),
        quantized_perplexity=math.exp(tokens.quantized_surprise / tokens.followed),
        float_tokens_per_second=float_seconds and 1 / float_seconds,
        quantized_tokens_per_second=1 / seconds,
        continuations=continuations if _can_prompt(decoding) else (),
        float_bytes=len(decoding.source.content),
        quantized_bytes=os.path.getsize(writer.program.path),
        float_latency_ms=1000 * (float_seconds or 0.0),
        quantized_latency_ms=1000 * seconds,
        runtime=writer.program.runtime,
        warnings=tuple(_warnings(divergence, tokens, adviser)),
    )
    return with_budgets(comparison, budget, tokens.evidence(errors, budget.accepted_db))


def _can_prompt(decoding: Decoding) -> bool:
    """Token ids may have come with no tokenizer, or with one that the model's table does not cover."""
    if decoding.tokenizer is None:
        return False
    prompts = map(decoding.tokenizer.encode, _PROMPTS)
    return all(prompt and max(prompt) < decoding.decoder.vocabulary for prompt in prompts)


def _prompts(decoding: Decoding) -> list[Array]:
    """Without words to start from, one prompt still times the model."""
    if decoding.tokenizer is None or not _can_prompt(decoding):
        return [decoding.windows[0, :1]]
    tokenizer = decoding.tokenizer
    return [np.array([*tokenizer.start, *tokenizer.encode(prompt)]) for prompt in _PROMPTS]


def _continued(decoding: Decoding, runner: Runner, writer: Writer, prompts: list[Array]) -> tuple[list[str], float]:
    """The text after each prompt, and the seconds for a token."""
    texts = []
    seconds = []
    for prompt in prompts:
        prompt = prompt[: writer.decoder.context - 1]
        written, spent = writer.write(runner, prompt, min(_CONTINUATION_TOKENS, writer.decoder.context - len(prompt)))
        seconds.append(spent)
        if decoding.tokenizer:
            # Decoded alone, the first token would lose the space before it.
            whole = decoding.tokenizer.decode([*prompt.tolist(), *written.tolist()])
            texts.append(whole.removeprefix(decoding.tokenizer.decode(prompt.tolist())))
    return texts, min(seconds)


def _warnings(divergence: float, tokens: NextTokens, adviser: Adviser) -> Iterator[str]:
    surprise = tokens.float_surprise / tokens.followed
    if tokens.float_near_chance:
        yield (
            f"The FLOAT model is near chance on this text: its perplexity is {math.exp(surprise):,.0f}, with "
            f"{tokens.vocabulary:,} tokens to choose from. These figures then say little. Check that the tokenizer is "
            "the model's own, and that the float model was converted correctly."
        )
    if tokens.logits.not_finite:
        yield "The logits were NaN or infinite in the quantized model only."
    elif divergence > FAR_KL:
        advice = adviser.advice({"block_size": 32}, {"weight_bits": 8}, f"{TUNE} with a limit on the divergence")
        yield f"The quantized model is FAR FROM the float model: the KL divergence is {divergence:.2f}.{advice}"
