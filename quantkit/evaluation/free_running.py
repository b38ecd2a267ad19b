"""What a quantized encoder-decoder writes by itself, and whether that text is broken.

Both models first read the float model's tokens. Where the quantized one would have chosen the same at every step, that
is its own text too. Otherwise it writes on from the first step at which they part.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantkit.data.store import Kept, Shelf
from quantkit.evaluation.answers.classes import NEAR_TIE
from quantkit.kernels import Array
from quantkit.language.transcribing import Transcriber
from quantkit.runtime.program import Program, Sample

STOPS_EARLY, REPEATS = "stops early", "repeats itself"
# As for classes, a token is as good a choice if the float model's logit for it is less than this behind the best one's.
_NEAR_TIE_GAP = -np.log(1 - NEAR_TIE)
# A text stops early if it lacks this share of the float model's tokens, and at least so many.
_MISSING_SHARE, _MIN_MISSING = 1 / 3, 3
# It repeats itself if this many more of its runs of three tokens occurred before.
_RUN, _MIN_REPEATS = 3, 6


class Run(NamedTuple):
    sample: Sample
    """Without its calls. It has the float model's tokens."""
    written: tuple[int, ...]
    """The quantized model's."""
    is_forgiven: bool
    """Whether the two parted at a near tie. Either may then go on as it likes."""
    fault: str


class _Parting(NamedTuple):
    sample: Kept
    agreed: int
    """How many tokens both models have alike."""
    is_near_tie: bool


@dataclass
class FreeRuns:
    transcriber: Transcriber
    shelf: Shelf
    _samples: list[Sample] = field(default_factory=list)
    _partings: dict[int, _Parting] = field(default_factory=dict)

    def add(self, sample: Sample, expected: Array, actual: Array) -> None:
        """Takes both models' logits, with a row for each step of the sample."""
        chosen = actual.argmax(axis=1)
        for step, allowed in enumerate(self.transcriber.prompt.choices[1:]):
            chosen[step] = max(allowed, key=actual[step].__getitem__)
        wanted = sample.written[1:]
        if (differs := chosen != wanted).any():
            step = int(differs.argmax())
            gap = expected[step, wanted[step]] - expected[step, chosen[step]]
            kept = self.shelf.keep(Sample(sample.calls[:1], written=sample.written))
            self._partings[len(self._samples)] = _Parting(kept, step + 1, bool(gap < _NEAR_TIE_GAP))
        self._samples.append(Sample((), name=sample.name, transcript=sample.transcript, written=sample.written))

    def of(self, program: Program) -> list[Run]:
        """One for each sample. The program is the quantized model, set up to take the samples."""

        def write(parting: _Parting) -> tuple[int, ...]:
            sample = parting.sample.load()
            return self.transcriber.write(program, sample.calls[0].inputs, sample.written[: parting.agreed])

        runs = [Run(sample, sample.written, False, "") for sample in self._samples]
        texts = self.transcriber.runner.map(write, self._partings.values())
        for (number, parting), written in zip(self._partings.items(), texts, strict=True):
            self.shelf.drop(parting.sample)
            sample = self._samples[number]
            fault = "" if parting.is_near_tie else fault_of(self.transcriber, sample.written, written)
            runs[number] = Run(sample, written, parting.is_near_tie, fault)
        return runs


def fault_of(transcriber: Transcriber, expected: tuple[int, ...], actual: tuple[int, ...]) -> str:
    """Empty for a text that merely differs."""
    wanted, got = map(transcriber.own_tokens, (expected, actual))
    # Where the float model's own text is broken, it is no measure of another.
    if not transcriber.has_stopped(expected) and _repeats(wanted) >= _MIN_REPEATS:
        return ""
    if _repeats(got) >= _repeats(wanted) + _MIN_REPEATS:
        return REPEATS
    missing = len(wanted) - len(got)
    is_short = missing >= max(_MISSING_SHARE * len(wanted), min(_MIN_MISSING, len(wanted)), 1)
    return STOPS_EARLY if is_short and _repeats(wanted) < _MIN_REPEATS else ""


def _repeats(tokens: tuple[int, ...]) -> int:
    runs = [tokens[start : start + _RUN] for start in range(len(tokens) - _RUN + 1)]
    return len(runs) - len(set(runs))
