"""The errors and warnings that users read. A warning has a kind, by which a program can tell it apart."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple, Self

from quantkit.spelling import spelled

_CONCERNING = " This concerns "
# A warning about more subjects than this counts the rest.
_NAMED_SUBJECTS = 4


class QuantkitError(Exception):
    """Bad input. The message names the cause and the remedy."""

    def __str__(self) -> str:
        # Each argument is one line. A line break inside one came with a name from a user's file, so it stays text.
        return spelled("\n".join(map(printable, self.args)))


class RuntimeFailure(QuantkitError):
    """A runtime refused a model, crashed on it or hung."""


class InternalError(QuantkitError):
    """quantkit tripped over a model that the runtime accepts."""


class QuantkitWarning(UserWarning):
    """A result exists, but something about it needs attention."""

    kind: str = ""
    """As in the result's `warning_kinds`."""


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Explains a failure to write a temporary file."""
    try:
        yield
    except OSError as error:
        advice = "Free some space, or set TMPDIR elsewhere."
        raise QuantkitError(f"Cannot write scratch files: {error.strerror}. {advice}") from error


def printable(text: object) -> str:
    """The text with control codes, and marks that turn the direction of writing, spelled as Python escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def indented(items: Sequence[str], most: int = 8) -> list[str]:
    """The first few items as lines of an error, and a line that counts the rest."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return [f"  {item}" for item in (*items[:most], *rest)]


def listed(names: Iterable[object], most: int = 8, count: int | None = None) -> str:
    """The first few names with commas between them, and how many more there are. `count` includes any not given."""
    items = [str(name) for name in names]
    shown = items[:most]
    rest = (count or len(items)) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def shortened(text: str, most: int = 90) -> str:
    """Both ends of a long text. The name of an op or a tensor needs `short_name`, which keeps its layer's number."""
    half = most // 2
    return text if len(text) <= most else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[len(text) - half :]}"


def near_names(wanted: str, known: Iterable[str]) -> str:
    """The three known names that are most like a misspelled one."""
    return listed(difflib.get_close_matches(wanted, sorted(set(known)), n=3, cutoff=0.0))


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
    BUDGET = "budget"
    """The result does not fit the device's RAM or flash."""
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
