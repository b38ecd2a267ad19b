"""The task of an encoder-decoder. The float model writes for each sample, and both halves are run on that text."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from quantkit.algorithms.algorithm import Context
from quantkit.algorithms.efforts import Effort
from quantkit.algorithms.encoder_decoders import paired_efforts
from quantkit.algorithms.rotation.halves import halves_rotated
from quantkit.algorithms.rotation.reweighting import Turned
from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Observed
from quantkit.data.splits import Splits
from quantkit.data.store import Shelf, Subset
from quantkit.data.tokenizer import load_tokenizer
from quantkit.errors import Notice, QuantkitError
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.judges.judge import Judge
from quantkit.evaluation.judges.writing import judge_of
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.language.encoder_decoder import EncoderDecoder
from quantkit.language.paired_window import paired_sample, paired_window
from quantkit.language.prompts import prompt_for
from quantkit.language.text_format import TextFormat
from quantkit.language.transcribing import Transcriber, expects
from quantkit.language.tying import tunable_layers
from quantkit.plan.requests import clips_ranges, needs_ranges
from quantkit.recipe import Recipe
from quantkit.results.model import Skipped
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner
from quantkit.tasks.direct import Direct
from quantkit.tasks.rotated import rotated_like


def transcriber_of(
    source: Source, program: Program, pair: EncoderDecoder, recipe: Recipe, runner: Runner
) -> Transcriber:
    """It may run the float model, to find the prompt."""
    assert source.tokenizer
    tokenizer = load_tokenizer(source.tokenizer)
    text = TextFormat(tokenizer, source.language)
    prompt = prompt_for(text, pair.vocabulary, recipe.language, recipe.prompt, partial(expects, pair, program, runner))
    if len(prompt) >= pair.context:
        raise QuantkitError(
            f"The prompt has {len(prompt)} tokens, and the decoder reads only {pair.context}. Shorten it."
        )
    return Transcriber(pair, prompt, tokenizer, runner)


def description_of(transcriber: Transcriber) -> str:
    """How the model is called, for the summary."""
    pair = transcriber.pair
    encoder, decoder = (pair.entries[number].signature for number in (pair.encoder, pair.decoder))
    choices = transcriber.prompt.choices
    prompt = ", ".join(str(tokens[0]) if len(tokens) == 1 else "each sample's language" for tokens in choices)
    caches = f" and keeps {len(pair.entry.feedback)} cache(s)" * bool(pair.entry.feedback)
    return (
        f"An encoder-decoder: {decoder} takes {len(pair.from_encoder)} output(s) of {encoder}{caches}. "
        f"Its prompt is the token(s) {prompt}."
    )


@dataclass(frozen=True)
class Transcribing(Direct):
    transcriber: Transcriber

    reports_layers = False

    @property
    def pair(self) -> EncoderDecoder:
        return self.transcriber.pair

    @cached_property
    def judge(self) -> Judge:
        return judge_of(self.transcriber)

    @property
    def efforts(self) -> Mapping[str, Effort]:
        return paired_efforts(self, self.recipe)

    @property
    def alphabet(self) -> None:
        return None

    @property
    def fed_program(self) -> Program:
        encoder = replace(self.pair.entries[self.pair.encoder], gives=())
        return replace(self.program, entries=(encoder,), state="none")

    def completed(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        return self.transcriber.with_calls(self.program, samples)

    def rotated(self, model: Model, recipe: Recipe) -> Turned:
        # A rotation spreads a few huge channels over all the others, where equalization cannot reach them.
        return halves_rotated(model, self.pair, recipe.seed, self.runner, turns_encoder=not needs_ranges(recipe))

    def equalized(self, context: Context, model: Model, kept: Container[str], skipped: list[Skipped]) -> Model:
        return model  # Its caches have no type of their own.

    def observe(self, model: Model, samples: Splits) -> Mapping[str, Observed]:
        calibrator = Calibrator(model, self.runner, self.program.entries, clips_ranges(self.recipe), channels=True)
        calibrator.observe(samples.fit)
        calibrator.observe_held_out(samples.held)
        return calibrator.observed

    def to_fit(self, context: Context) -> Context:
        samples = context.samples.fit
        length = min(max(len(item.sample.written) for item in samples.items), self.pair.context)
        view: Callable[[Model], Model] = partial(paired_window, pair=self.pair, length=length, runner=self.runner)
        shelf = Shelf(self.runner.scratch_file)
        windows = Subset([shelf.keep(paired_sample(self.pair, sample, length)) for sample in samples])
        evaluator = Evaluator(self.runner, context.evaluator.reference, (), view=view)
        return replace(context, samples=Splits(fit=windows), evaluator=evaluator)

    def counterpart(self, graph: Model, recipe: Recipe) -> tuple[Model, tuple[Notice, ...]]:
        return rotated_like(self, graph, recipe, self.rotated)

    def tunable(self, planned: Model, simplified: Model) -> dict[str, tuple[str, ...]]:
        """A table's readers are raised together, or it would be stored twice."""
        found = super().tunable(planned, simplified)
        tied = tunable_layers(simplified, found)
        followers = {at for key, addresses in tied.items() for at in addresses if at != key}
        return {key: tied.get(key, addresses) for key, addresses in found.items() if key not in followers}
