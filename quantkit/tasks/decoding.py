"""The task of a decoder on text. It is fitted and measured through its window, and run token by token."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.algorithms.efforts import DECODER_EFFORTS
from quantkit.calibration.calibrator import Calibrator
from quantkit.data.documents import Document, read_documents
from quantkit.data.splits import ASIDE_SHARE, SearchSplits, Splits, with_check
from quantkit.data.store import Kept, Subset
from quantkit.data.tokenizer import Tokenizer, load_tokenizer
from quantkit.errors import Kind, Notice, QuantkitError
from quantkit.evaluation.evaluator import Evaluator
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model, reachable
from quantkit.kernels import Array
from quantkit.kernels.divergence import divergence_sums
from quantkit.kernels.intervals import MIN_SAMPLES_TO_TELL
from quantkit.language.corpus import WINDOW_TOKENS, windows_of
from quantkit.language.decoder import Decoder, find_decoder
from quantkit.language.tying import tunable_layers
from quantkit.language.vectorize import NotVectorizable
from quantkit.language.window import stepwise_sample, window_of, window_sample
from quantkit.language.writing import Writer, own_text, speeds
from quantkit.runtime.program import Program, Sample
from quantkit.tasks.task import SampleStream, SearchNeeds, Task, Tryout

_log = logging.getLogger(__name__)

# Candidates differ by tens of percent in KL, which this many windows of the same text tell apart. As many others
# give the figures.
_HELD_WINDOWS = 4
# Time grows in proportion, and 48 windows give the widest layers several rows for each input.
FITTED_WINDOWS = {"fast": _HELD_WINDOWS, "balanced": 2 * _HELD_WINDOWS + 48, "best": 2 * _HELD_WINDOWS + 128}
# Writing a window takes ten times as long as fitting to it.
OWN_WINDOWS = 2 * _HELD_WINDOWS + 18
# `compare` decodes token by token, so it takes few steps from each of several windows.
COMPARED_WINDOWS = 8
_COMPARED_STEPS = 64
# A diagnosis runs the model once for each layer.
_DIAGNOSED_WINDOWS = 2
# The window and the file's own signatures round the same activations, apart from values that lie near a tie.
_CHECKED_STEPS = 8
_SAME_MODEL_KL = 0.1
# How many tokens are read without XNNPACK. The second is the first to read the caches.
_STEPS_ON_OTHER_KERNELS = 2
# Each token reads every weight, which takes seconds once they do not fit in memory. So `quantize` stops at this size.
_MAX_TIMED_FLOAT_BYTES = 1 << 30
_OWN_TEXT = "There were no samples, so the model was fitted to, and checked on, text that the float model wrote."
_NOT_TIMED = "The float model is too large to load whole here, so it was not timed. `quantkit compare` does that."


@dataclass(frozen=True)
class Decoding(Task):
    decoder: Decoder
    documents: list[Document] | None
    """None if the float model is to write the text."""
    count: int
    """How many windows to take, or 0 for all."""

    efforts = DECODER_EFFORTS
    tunes_activations = False
    reports_layers = False

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Token ids need no tokenizer, and so none of the optional packages."""
        try:
            return load_tokenizer(self.source.tokenizer) if self.source.tokenizer else None
        except QuantkitError as error:
            has_words = any(isinstance(document.content, str) for document in self.documents or ())
            if has_words or not isinstance(error.__cause__, ImportError):
                raise
            return None

    @cached_property
    def windows(self) -> Array:
        """[window, token]"""
        if self.documents is not None:
            return windows_of(self.documents, self.decoder, self.tokenizer, self.count, self.recipe.seed)
        shape = (self.count, min(WINDOW_TOKENS, self.decoder.context))
        _log.info("There are no samples, so the float model writes %d windows of %d tokens.", *shape)
        start = self.tokenizer.start if self.tokenizer else ()
        return own_text(Writer(self.decoder, self.program), self.runner, start, shape, self.recipe.seed)

    def read(self, calibrator: Calibrator | None, search: SearchNeeds | None = None) -> Splits:
        kept = self._shuffled(self.windows, self.recipe.seed)
        effort = self.recipe.effort
        aside = min(len(kept) // ASIDE_SHARE, _HELD_WINDOWS)
        splits = replace(
            # With no fit, nothing is chosen, so all the windows can give the figures.
            Splits(held=kept) if effort == "fast" else Splits.of(kept, {0: aside}, effort, _HELD_WINDOWS),
            tuning=SearchSplits(limit=self.recipe.samples),
            read=len(kept),
            warnings=(Notice(Kind.SAMPLES, _OWN_TEXT),) if self.documents is None else (),
        )
        if search is None:
            return splits
        is_validation = search.validation is not None
        documents = read_documents(search.validation) if is_validation else self.documents
        if documents is None:
            raise QuantkitError("The validation samples must be text or token ids, as the calibration samples are.")
        return with_check(splits, splits.held, len(splits.held), self._unseen(documents), is_validation)

    def _unseen(self, documents: list[Document]) -> Subset:
        """Enough windows for a final check, none of which is among those that are fitted to or searched with."""
        count, length = self.windows.shape
        seed = self.recipe.seed
        windows = windows_of(documents, self.decoder, self.tokenizer, MIN_SAMPLES_TO_TELL + count, seed, length)
        seen = {tokens.tobytes() for tokens in self.windows}
        fresh = np.array([tokens for tokens in windows if tokens.tobytes() not in seen])
        return self._shuffled(fresh, seed)[:MIN_SAMPLES_TO_TELL]

    def _shuffled(self, windows: Array, seed: int) -> Subset:
        """So that the first few come from all over the text."""
        order = np.random.default_rng(seed).permutation(len(windows))
        return Subset([Kept(window_sample(self.decoder, windows[number])) for number in order])

    def view(self, model: Model) -> Model:
        try:
            return window_of(model, self._decoder_in(model, "The other model"), self.windows.shape[1])
        except NotVectorizable as error:
            raise QuantkitError(
                f"{self.source.title} cannot be fitted to text, because {error}. Quantize it with no samples at the "
                "default effort; `quantkit compare` can still measure the result on text."
            ) from error

    def _decoder_in(self, graph: Model, title: str) -> Decoder:
        decoder = find_decoder(graph)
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
        return replace(program, entries=self._decoder_in(graph, program.title).entries)

    def tryout(self, program: Program, graph: Model, held: Subset) -> Tryout:
        window = self._window_program(graph, program.title)
        decoder = self._decoder_in(graph, program.title)
        self._check_window(decoder, program, window)
        # A target examines the first signature alone, and the runtime would pack the weights again for each other one.
        first = graph.subgraphs[0]
        signatures = [signature for signature in graph.signatures if signature.subgraph is first]
        alone = export_program(Model(reachable([first]), signatures), self.runner, program.title)
        examined = replace(alone, runtime=program.runtime, python=program.python)
        steps = Sample(tuple(decoder.steps(self.windows[0, :_STEPS_ON_OTHER_KERNELS], 0)))
        # The file has run by now, so a sample with no call is enough to load it.
        return Tryout(program, window, examined, Sample(()), (steps,))

    def _check_window(self, decoder: Decoder, whole: Program, window: Program) -> None:
        """All figures come from the window, so the file's own signatures must give the same logits."""
        stepwise = stepwise_sample(decoder, self.windows[0], _CHECKED_STEPS)
        assert stepwise.label is not None
        steps = len(stepwise.label)
        ((_, (by_call,)),) = self.runner.predict([whole], [stepwise])
        ((_, (((at_once,),),)),) = self.runner.predict([window], [window_sample(decoder, self.windows[0])])
        by_step = np.stack([outputs[decoder.logits].reshape(-1) for outputs in by_call[-steps:]])
        divergence = float(divergence_sums(at_once[:steps], by_step).noise_ratio)
        if divergence > _SAME_MODEL_KL:
            raise QuantkitError(
                f"Prefill and decode do not give the logits that were fitted and measured (KL {divergence:.2g}), so "
                "nothing was written. Quantize the model with no samples at the default effort, and please report this."
            )

    def stream(self) -> SampleStream:
        samples = (stepwise_sample(self.decoder, tokens, _COMPARED_STEPS) for tokens in self.windows)
        return SampleStream(samples, len(self.windows), [])

    def to_diagnose(self, seen: Subset) -> Subset:
        return self._shuffled(self.windows, 0)[:_DIAGNOSED_WINDOWS]

    def speed(self, evaluator: Evaluator, quantized: Program, graph: Model, thorough: bool) -> dict[str, Any]:
        times_float = thorough or len(self.source.content) <= _MAX_TIMED_FLOAT_BYTES
        float_writer = Writer(self.decoder, self.program) if times_float else None
        writer = Writer(self._decoder_in(graph, quantized.title), quantized)
        figures = speeds(self.runner, float_writer, writer, self.tokenizer, self.windows[0, :1])
        return figures | {"warnings": () if times_float else (Notice(Kind.NOT_CHECKED, _NOT_TIMED),)}
