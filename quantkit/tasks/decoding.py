"""The task of a decoder on text. It is fitted and measured through its window, and run token by token."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from quantkit.algorithms.algorithm import Context
from quantkit.algorithms.decoders import caches_equalized, decoder_efforts, decoder_rotated
from quantkit.algorithms.efforts import Effort
from quantkit.algorithms.rotation.reweighting import Turned
from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Observed, merge_into
from quantkit.data.documents import Document
from quantkit.data.splits import Splits
from quantkit.data.store import Kept, Subset
from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.evaluation.budget import Budget
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.judges import judge_for
from quantkit.evaluation.judges.judge import Judge, Question
from quantkit.formats.importer import import_model
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.formats.programs import export_program
from quantkit.graph.interface import entries_of
from quantkit.graph.model import Model, Signature, reachable
from quantkit.graph.stand_ins import needs_stand_ins
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder, find_decoder
from quantkit.language.twins import shared_between_twins
from quantkit.language.tying import tunable_layers
from quantkit.language.vectorize import NotVectorizable
from quantkit.language.window import flat_step, window_of
from quantkit.language.writing import Writer, answers, own_text
from quantkit.plan.advice import Adviser
from quantkit.plan.requests import clips_ranges
from quantkit.recipe import MIXED, Recipe
from quantkit.results.model import CacheInfo, Skipped
from quantkit.runtime.program import Program, Sample
from quantkit.tasks.decoder_checks import cache_sizes, check_window, loading_sample, slowdown
from quantkit.tasks.decoder_text import COMPARED_WINDOWS, DecoderText, tokens_of
from quantkit.tasks.rotated import rotated_like
from quantkit.tasks.task import SampleStream, SearchNeeds, Task, Tryout

# A diagnosis runs the model once for each layer.
_DIAGNOSED_WINDOWS = 2
# The extremes of a decoder's tensors come mostly from its first token, and settle within a few windows.
_CALIBRATED_WINDOWS = 16
_CALIBRATED_STEPS = 4
# `quantize` takes one long window, and judges this many tokens at its end.
_LONG_STEPS = 128
# How much of a sample's text the two models go on from.
_OPENING_TOKENS = 16
# How many tokens are read without XNNPACK. The second is the first to read the caches.
_STEPS_ON_OTHER_KERNELS = 2
# Each token reads every weight, which takes seconds once they do not fit in memory. So `quantize` stops at this size.
_MAX_LOADED_FLOAT_BYTES = 1 << 30
_NOT_LOADED = (
    "The float model is too large to load whole here, so it was not timed, and neither long windows nor the two "
    "models' own answers were compared. `quantkit compare` does that."
)
_STAND_IN = "Only LiteRT-LM has one of the model's custom ops, so it was run with builtin ops in that one's place."


@dataclass(frozen=True)
class Decoding(Task):
    decoder: Decoder
    documents: list[Document] | None
    """None if there is no text."""

    calibrates_as_it_reads = False
    tunes_activations = False
    reports_layers = False

    @property
    def efforts(self) -> Mapping[str, Effort]:
        return decoder_efforts(self, not self.text.is_random)

    @property
    def about(self) -> LanguageMetadata:
        return self.source.language

    @cached_property
    def text(self) -> DecoderText:
        return DecoderText(self.source, self.decoder, self.recipe, self.fits, self.documents, self._own_text)

    def _own_text(self, shape: tuple[int, int]) -> Array:
        writer = self._writer(self.decoder, self.float_program)
        return own_text(writer, self.runner, self.text.format.start, shape, self.recipe.seed)

    def _writer(self, decoder: Decoder, program: Program) -> Writer:
        return Writer(decoder, program, self.text.format.pad)

    @property
    def _warnings(self) -> tuple[Notice, ...]:
        return (*self.text.warnings, *[Notice(Kind.NOT_CHECKED, _STAND_IN)] * needs_stand_ins(self.model))

    def read(self, calibrator: Calibrator | None, search: SearchNeeds | None = None) -> Splits:
        return replace(self.text.splits(search), warnings=self._warnings)

    def observe(self, model: Model, samples: Splits) -> Mapping[str, Observed]:
        """The window shows many texts, and the model's own signatures show the late positions of one."""
        histograms = clips_ranges(self.recipe) or self.recipe.scheme == MIXED
        windows = samples.kept[:_CALIBRATED_WINDOWS]
        view = self.view(model)
        observed = Calibrator(view, self.runner, entries_of(view), histograms, xnnpack=False).statistics(windows)
        texts = tokens_of(windows)
        decoder = self._decoder_in(model)
        stepwise = Calibrator(decoder.model, self.runner, decoder.entries, xnnpack=False)
        for key, seen in stepwise.statistics([self.text.long_sample(texts, texts[0], _CALIBRATED_STEPS)]).items():
            merge_into(observed, key, seen)
        return shared_between_twins(model, observed)

    def counterpart(self, graph: Model, recipe: Recipe) -> tuple[Model, tuple[Notice, ...]]:
        return rotated_like(self, graph, recipe, self.rotated)

    def rotated(self, model: Model, recipe: Recipe) -> Turned:
        return decoder_rotated(model, self.about, self.step_of, recipe.seed, self.runner)

    def to_fit(self, context: Context) -> Context:
        return context

    def equalized(self, context: Context, model: Model, kept: Container[str], skipped: list[Skipped]) -> Model:
        return caches_equalized(self.step_of, context, model, kept, skipped)

    def view(self, model: Model) -> Model:
        try:
            return window_of(model, self._decoder_in(model), self.text.windows.shape[1], self.runner)
        except NotVectorizable as error:
            raise QuantkitError(
                f"{self.source.title} cannot be fitted to text, because {error}. Quantize it with no samples at the "
                "default effort; `quantkit compare` can still measure the result on text."
            ) from error

    def step_of(self, model: Model) -> tuple[Decoder, Signature]:
        decoder = self._decoder_in(model)
        return decoder, flat_step(decoder, self.runner)

    def _decoder_in(self, graph: Model, title: str = "The other model") -> Decoder:
        decoder = find_decoder(graph, self.about)
        if decoder is None or decoder.vocabulary != self.decoder.vocabulary:
            raise QuantkitError(f"{title} is not the same decoder as {self.source.title}. Check the two paths.")
        return decoder

    def _window_program(self, model: Model, title: str) -> Program:
        program = export_program(self.view(model), self.runner, title)
        return replace(program, entries=(replace(program.entries[0], logits=0),))

    def reference(self, model: Model) -> Program:
        # For XNNPACK, each worker would write a packed copy of every weight. The slower builtin kernels need none.
        return replace(self._window_program(model, self.source.title), xnnpack=False)

    def tunable(self, planned: Model, simplified: Model) -> dict[str, tuple[str, ...]]:
        return tunable_layers(simplified, {op.key for op in self.view(simplified).ops()})

    def driven(self, program: Program, graph: Model) -> Program:
        decoder = self._decoder_in(graph, program.title)
        if decoder.model is not graph or (needs_stand_ins(graph) and not program.stand_in):
            chained = export_program(decoder.model, self.runner, program.title)
            program = replace(chained, runtime=program.runtime, python=program.python)
        return replace(program, entries=decoder.entries)

    @cached_property
    def judge(self) -> Judge:
        return judge_for(replace(self.program, entries=self.decoder.entries))

    def tryout(self, program: Program, graph: Model, held: Subset) -> Tryout:
        window = self._window_program(graph, program.title)
        decoder = self._decoder_in(graph, program.title)
        check_window(self.runner, decoder, program, window, self.text.windows[0], self.text.format.pad)
        # A target examines the first signature alone, and the runtime would pack the weights again for each other one.
        first = graph.subgraphs[0]
        signatures = [signature for signature in graph.signatures if signature.subgraph is first]
        alone = export_program(Model(reachable([first]), signatures), self.runner, program.title)
        examined = replace(alone, runtime=program.runtime, python=program.python)
        steps = Sample(tuple(decoder.steps(self.text.windows[0, :_STEPS_ON_OTHER_KERNELS], 0)))
        return Tryout(program, window, examined, loading_sample(alone.entries[0], decoder.context), (steps,))

    def stream(self) -> SampleStream:
        return SampleStream(self.text.stepwise(), len(self.text.windows), list(self._warnings))

    def to_diagnose(self, seen: Subset) -> Subset:
        return self.text.shuffled(self.text.windows)[:_DIAGNOSED_WINDOWS]

    def speed(self, evaluator: Evaluator, quantized: Program, graph: Model, thorough: bool) -> dict[str, Any]:
        """It also gives what else needs both models' own signatures: their answers, and the long windows."""
        loads_float = thorough or self.source.size_bytes <= _MAX_LOADED_FLOAT_BYTES
        if not thorough:
            self.runner.unload(evaluator.reference)  # The float window, which a second worker would keep all the while.
        float_writer = self._writer(self.decoder, self.float_program) if loads_float else None
        writer = self._writer(self._decoder_in(graph, quantized.title), quantized)
        openings = self.text.windows[: COMPARED_WINDOWS if thorough else 1, :_OPENING_TOKENS]
        figures = answers(self.runner, float_writer, writer, self.text.format, list(openings))
        if not loads_float:
            return figures | {"warnings": (Notice(Kind.NOT_CHECKED, _NOT_LOADED),)}
        if self.text.long_tokens and not thorough:
            figures |= self._long_check(evaluator, quantized)
        return figures | {"long_tokens": self.text.long_tokens}

    def _long_check(self, checking: Evaluator, quantized: Program) -> dict[str, Any]:
        """The windows that give the other figures are short, and some faults show only late in the caches."""
        sample = self.text.long_sample(self.text.windows, tokens_of(checking.samples)[0], _LONG_STEPS)
        evaluator = self.evaluator(self.float_program, self.model, Subset([Kept(sample)]))
        evaluator.cache_reference()  # So that no worker holds both models at once.
        evidence = self.judge.examine(evaluator, quantized, Question(Budget(), Adviser(self.recipe)))
        figures = {"long_kl": evidence.figures["long_kl"]}
        # One window has no interval, so its mean decides.
        if evidence.room_db < 0:
            text = (
                f"After {self.text.long_tokens} tokens the quantized model is FAR FROM the float model: the KL "
                f"divergence is {figures['long_kl']:.3g}."
            )
            figures |= {"far": True, "verdict": "damaged", "warnings": (Notice(Kind.DAMAGE, text),)}
        return figures

    def cache_info(self, graph: Model, without: Callable[[], Model]) -> CacheInfo | None:
        decoder = self._decoder_in(graph)
        ratio = slowdown(self.runner, decoder, self._decoder_in(without())) if self.recipe.cache else None
        # The task's own model may have had its caches widened from float16.
        return cache_sizes(self._decoder_in(import_model(self.source)), decoder, ratio)
