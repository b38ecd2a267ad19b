"""What two models wrote for each sample, and the error rates of that. jiwer aligns the texts."""

import unicodedata
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantkit.evaluation.metrics.spec import GROUPS, Score
from quantkit.extras import language_package
from quantkit.kernels import Array
from quantkit.results.comparison import ChangedTranscript
from quantkit.runtime.program import Sample

WER, CER = "wer", "cer"
_MAX_SHOWN = 50
# A model that gets this share of the words wrong has not understood the samples.
_AT_CHANCE = 90.0


def edit_library() -> Any:
    return language_package("jiwer", "Comparing texts")


def normalized(text: str) -> str:
    """In lower case, with dashes as spaces and no other punctuation."""
    text = unicodedata.normalize("NFKC", text).lower()
    kinds = ((letter, unicodedata.category(letter)) for letter in text)
    kept = (" " if kind == "Pd" else "" if kind.startswith("P") else letter for letter, kind in kinds)
    return " ".join("".join(kept).split())


def errors_in(truth: str, text: str, metric: str = WER) -> tuple[int, int]:
    """The edits from one to the other, and the length of the truth: in words, or in characters with the spaces."""
    truth, text = normalized(truth), normalized(text)
    length, other = (len(one.split() if metric == WER else one) for one in (truth, text))
    if not length or not other or truth == text:
        return abs(length - other), length
    jiwer = edit_library()
    found = (jiwer.process_words if metric == WER else jiwer.process_characters)(truth, text)
    return found.substitutions + found.deletions + found.insertions, length


class Written(NamedTuple):
    name: str
    label: str | None
    float_text: str
    quantized_text: str
    fault: str


class Transcripts:
    def __init__(self, output: str) -> None:
        edit_library()
        self._output = output
        self.rows: list[Written] = []

    def add(self, sample: Sample, float_text: str, quantized_text: str, fault: str = "") -> None:
        self.rows.append(Written(sample.name, sample.transcript, float_text, quantized_text, fault))

    def score(self, metric: str) -> Score:
        """Against the labels if there are any, and otherwise against the float model's texts."""
        labelled = [row for row in self.rows if row.label is not None]
        sums = np.zeros((GROUPS, 3))
        for number, row in enumerate(labelled or self.rows):
            truth = row.float_text if row.label is None else row.label
            before, length = errors_in(truth, row.float_text, metric)
            sums[number % GROUPS] += before, errors_in(truth, row.quantized_text, metric)[0], length
        float_rate, _ = _rates(sums, np.ones(GROUPS, bool))
        return Score(
            name=metric,
            title=metric.upper(),
            output=self._output,
            unit="%",
            higher_is_better=False,
            against_labels=bool(labelled),
            samples=len(labelled or self.rows),
            left_out=len(self.rows) - len(labelled),
            figures=partial(_rates, sums),
            float_at_chance=float_rate >= _AT_CHANCE,
            step=100 / max(sums[:, 2].sum(), 1),
            changed=self.changed(),
        )

    def changed(self) -> tuple[ChangedTranscript, ...]:
        """Any that broke off or repeat themselves come first, and then those with the most changed words."""
        counted = [(errors_in(row.float_text, row.quantized_text)[0], row) for row in self.rows]
        worst = sorted((pair for pair in counted if pair[0]), key=lambda pair: (not pair[1].fault, -pair[0]))
        return tuple(
            ChangedTranscript(**row._asdict(), changed_words=count, _pieces=_pieces(row.float_text, row.quantized_text))
            for count, row in worst[:_MAX_SHOWN]
        )


def _rates(sums: Array, groups: Array) -> tuple[float, float]:
    before, after, length = sums[groups].sum(axis=0).tolist()
    return 100 * before / max(length, 1), 100 * after / max(length, 1)


def _pieces(first: str, second: str) -> tuple[tuple[str, str], ...]:
    """Both texts, normalized, as runs of words that are the same in both or differ."""
    first, second = normalized(first), normalized(second)
    if not first or not second:
        return ((first, second),)
    before, after = first.split(), second.split()
    (runs,) = edit_library().process_words(first, second).alignments
    return tuple(
        (" ".join(before[run.ref_start_idx : run.ref_end_idx]), " ".join(after[run.hyp_start_idx : run.hyp_end_idx]))
        for run in runs
    )
