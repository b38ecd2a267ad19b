"""The word and character error rates of a model that scores characters for each frame (CTC), by greedy decoding.

An encoder-decoder has the same metrics, which its own judge counts.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.evaluator import Compared
from quantkit.evaluation.metrics.spec import MetricSpec, Score, Survey
from quantkit.evaluation.metrics.transcripts import CER, WER, Transcripts
from quantkit.evaluation.output_parts import Key
from quantkit.kernels import Array
from quantkit.kernels.alignments import collapsed
from quantkit.runtime.program import Entry
from quantkit.runtime.runner import Outputs

# A tokenizer may have a few special tokens that the model has no score for.
_MAX_UNSCORED = 4


def frame_outputs(entries: tuple[Entry, ...], alphabet: Tokenizer) -> Iterator[tuple[Key, int]]:
    """Each output, with its axis, that has a score for every character and perhaps one more for the blank."""
    for number, entry in enumerate(entries):
        for place in entry.answers:
            shape = entry.outputs[place].shape_signature
            for axis in range(len(shape) - 1, max(len(shape) - 3, -1), -1):
                has_frames = sum(size != 1 for size in shape) > 1
                if has_frames and -_MAX_UNSCORED <= shape[axis] - alphabet.size <= 1 < shape[axis]:
                    yield (number, place), axis


class _Frames:
    def __init__(self, metric: str, survey: Survey) -> None:
        alphabet = survey.alphabet
        if alphabet is None:
            raise QuantkitError(
                f"--metric {metric} needs the characters that the model writes. Give its tokenizer or vocab.json as "
                "--tokenizer, or a list of them as --class-names."
            )
        entries = tuple(survey.parts.entries)
        found = next(frame_outputs(entries, alphabet), None)
        if found is None:
            shapes = listed(list(port.shape_signature) for entry in entries for port in entry.outputs)
            raise QuantkitError(
                f"--metric {metric} needs an output that scores the {alphabet.size} characters for each frame, but the "
                f"outputs are {shapes}. Give the model's own characters, with | for a space."
            )
        self._metric = metric
        self._alphabet = alphabet
        self._key, self._axis = found
        self._transcripts = Transcripts(survey.parts.name(self._key))
        self._find_blank(entries[self._key[0]].outputs[self._key[1]].shape[self._axis], survey)

    def _find_blank(self, width: int, survey: Survey) -> None:
        """Lists put it first or last, or leave it out. It wins most frames, which tells where it is."""
        seen = [self._winners([call.entry for call in sample.calls], outputs) for sample, outputs in survey.answers]
        wins = np.bincount(np.concatenate([np.zeros(0, int), *seen], axis=None), minlength=width)
        is_unlisted = width > self._alphabet.size
        self._blank = (0 if wins[0] > wins[-1] else width - 1) if is_unlisted else int(wins.argmax())
        self._shift = int(is_unlisted and self._blank == 0)
        # A special token, such as <pad>, spells nothing anyway. A letter or a space may then be what wins most.
        if not is_unlisted and any(not self._alphabet.decode([token]) for token in range(width)):
            self._blank = -1

    def _winners(self, called: list[int], outputs: Outputs) -> Array:
        """[row of the batch, frame]. The calls of a sequence follow each other."""
        entry, place = self._key
        winners = [values[place].argmax(self._axis) for at, values in zip(called, outputs, strict=True) if at == entry]
        rows = [np.atleast_2d(one.squeeze()) for one in winners]
        return np.concatenate(rows, axis=1) if rows else np.zeros((0, 0), int)

    def _text(self, frames: Array) -> str:
        tokens = collapsed(frames, self._blank) - self._shift
        return " ".join(self._alphabet.decode(tokens.tolist()).split())

    def add(self, compared: Compared) -> None:
        called = [call.entry for call in compared.sample.calls]
        sides = (self._winners(called, outputs) for outputs in (compared.expected, compared.actual))
        for expected, actual in zip(*sides, strict=False):
            self._transcripts.add(compared.sample, self._text(expected), self._text(actual))

    def scores(self) -> list[Score]:
        return [self._transcripts.score(self._metric)]


SPECS = [MetricSpec(name, partial(_Frames, name), reads_text=True) for name in (WER, CER)]
