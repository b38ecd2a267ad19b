"""Scores of characters for each frame (CTC). They are judged by the texts that they spell, wherever those lie in time.

A character that moves by one frame changes nothing, and yet costs a divergence by frames as much as a wrong one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from quantkit.evaluation.answers.outputs import FloatOutputs, comparable
from quantkit.evaluation.answers.scores import are_probabilities, commonest, softmax
from quantkit.evaluation.measures import Answer, Calls, Gauge, Tally, percent, share_of_events
from quantkit.kernels import Array
from quantkit.kernels.alignments import collapsed, drawn_texts, log_likelihoods

TRANSCRIPT = "transcript"
_DIVERGENCE = Gauge(name="kl", title="KL divergence for each character", damaged=0.05)
_CHANGED = share_of_events(name="characters", title="Characters changed", damaged=0.04, shown=percent)
_DRAWS = 8
# This is added to every probability, since an 8-bit softmax rounds a small one to zero.
_FLOOR = 1e-3


@dataclass(frozen=True)
class _Frames:
    place: int
    frames_first: bool
    are_logits: bool
    blank: int

    def tally(self, expected: Calls, actual: Calls) -> Tally:
        divergence = changed = characters = 0.0
        pairs = comparable(self.place, expected, actual)
        # The calls of a sequence follow each other, and each row of a batch is a text.
        sides = [
            np.concatenate([_rows(one, self.frames_first) for one in side], 1) for side in zip(*pairs, strict=True)
        ]
        for scores in np.stack(sides, axis=1) if sides else ():
            if not np.isfinite(scores.max(axis=2)).all():
                continue
            both = softmax(scores).reshape(scores.shape) if self.are_logits else scores.clip(0, 1)
            wanted, got = (collapsed(one.argmax(axis=1), self.blank).tolist() for one in both)
            divergence += self._divergence(both)
            changed += _edits(wanted, got)
            characters += max(len(wanted), 1)
        return (divergence, characters), (changed, characters)

    def _divergence(self, both: Array) -> float:
        """Of whole texts, estimated on some that the float model may write."""
        wanted, got = log_likelihoods(both + _FLOOR, drawn_texts(both[0], self.blank, _DRAWS), self.blank)
        # The divergence is the mean of these gaps. This form has about the same mean, and is far less noisy.
        gaps = np.abs(wanted - got)
        return float((gaps + np.expm1(-gaps)).mean())


def find_transcripts(outputs: FloatOutputs) -> Iterator[Answer]:
    """Only if that is known to be the task, since the frames of a tagger or a sound detector look alike."""
    for place in outputs.free() if outputs.is_told else ():
        values = outputs.values(place)
        if any(sum(size > 1 for size in value.shape) < 2 for value in values):
            continue
        # The blank wins many frames, which shows both where it is and along which axis the classes lie.
        frames_first = _blank_share(values, True) >= _blank_share(values, False)
        rows = np.concatenate([np.concatenate(_rows(value, frames_first)) for value in values])
        frames = _Frames(place, frames_first, not are_probabilities(rows), commonest(rows.argmax(axis=1)))
        yield outputs.take(TRANSCRIPT, [place], [_DIVERGENCE, _CHANGED], frames.tally)


def _rows(value: Array, frames_first: bool) -> Array:
    """As [row of the batch, frame, class]."""
    rows = value.reshape(-1, *np.atleast_2d(value.squeeze()).shape[-2:])
    return rows if frames_first else rows.swapaxes(1, 2)


def _blank_share(values: list[Array], frames_first: bool) -> float:
    """It is 0 if the number of classes would vary."""
    rows = [_rows(value, frames_first) for value in values]
    if len({one.shape[2] for one in rows}) > 1:
        return 0.0
    winners = np.concatenate([one.argmax(axis=2) for one in rows], axis=None)
    return float((winners == commonest(winners)).mean())


def _edits(first: list[int], second: list[int]) -> int:
    runs = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    return sum(max(end - start, to - since) for kind, start, end, since, to in runs if kind != "equal")
