"""Warnings: sentences that each have a kind, by which a program can tell them apart."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from quantkit.errors import listed
from quantkit.spelling import spelled

_CONCERNING = " This concerns "
# A warning about more subjects than this counts the rest.
_NAMED_SUBJECTS = 4


class Kind(StrEnum):
    """What a warning is about. Later releases may add kinds."""

    DAMAGE = "damage"
    """The quantized model's answers are far from the float model's."""
    NO_GROUNDS = "no-grounds"
    """The figures prove little, or leave some outputs out."""
    UNSURE = "unsure"
    """A budget seems met, but the samples are too few to tell."""
    NOT_CHECKED = "not-checked"
    """A check was left out, or made on a stand-in for the target."""
    KERNELS = "kernels"
    """The result does not behave alike on all the kernels that it may meet."""
    PRECISION = "precision"
    """Some ops or values have too little precision, or stay float."""
    INTERFACE = "interface"
    """The application must treat the inputs, outputs or metadata in another way than it may expect."""
    TARGET = "target"
    """The target runs some ops slowly, or may not run them."""
    SEARCH = "search"
    """The rescue or the search stopped short."""
    SETTINGS = "settings"
    """An option had no effect, or has a cost."""
    LEFT_OUT = "left-out"
    """Some files, rows, columns or models of a bundle were not used."""
    SAMPLES = "samples"
    """The samples may not be prepared as the model expects."""
    LABELS = "labels"
    """Some labels are missing, were not used or look wrong."""
    REPORT = "report"
    """A report or overlay is missing or incomplete."""


class Notice(str):
    """The text of a warning, with its kind."""

    kind: Kind

    def __new__(cls, kind: Kind, text: str) -> Self:
        notice = super().__new__(cls, spelled(text))
        notice.kind = kind
        return notice

    def __reduce__(self) -> tuple[type, tuple[Kind, str]]:
        return Notice, (self.kind, str(self))


Warn = Callable[[Kind, str], None]


class Finding(NamedTuple):
    """One thing to warn of, such as an op or an output. All that have one template make a single warning."""

    kind: Kind
    template: str
    """With {} where the subjects go."""
    subject: str


def merged(findings: Iterable[Finding]) -> list[Notice]:
    subjects: dict[tuple[Kind, str], dict[str, None]] = {}
    for kind, template, subject in findings:
        subjects.setdefault((kind, template), {})[subject] = None
    return [
        Notice(kind, template.replace("{}", listed(found, _NAMED_SUBJECTS), 1))
        for (kind, template), found in subjects.items()
    ]


def concerning(names: Sequence[str], count: int | None = None) -> str:
    """The last sentence of a warning about `count` samples, which names the first few.

    A warning names samples, or quotes their files, only in this sentence, so that a report can leave it out.
    """
    return f"{_CONCERNING}{listed(names, count=count)}."


def without_samples(warning: Notice) -> Notice:
    """Without the sentence that `concerning` wrote."""
    return Notice(warning.kind, warning.partition(_CONCERNING)[0])
