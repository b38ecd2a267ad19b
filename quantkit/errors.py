"""The errors that users read."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


class QuantkitError(Exception):
    """Bad input. The message names the cause and the remedy."""


class RuntimeFailure(QuantkitError):
    """A runtime refused a model, crashed on it or hung."""


class InternalError(QuantkitError):
    """quantkit tripped over a model that the runtime accepts."""


class QuantkitWarning(UserWarning):
    """A result exists, but something about it needs attention."""


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few names with commas between them, and how many more there are."""
    items = [str(name) for name in names]
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shortened(name: str, most: int = 90) -> str:
    """Converters join the names of fused ops into hundreds of letters, of which both ends tell the most."""
    return name if len(name) <= most else f"{name[: most // 2]}\N{HORIZONTAL ELLIPSIS}{name[-(most // 2) :]}"


def near_names(wanted: str, known: Iterable[str]) -> str:
    """The three known names that are most like a misspelled one."""
    return listed(difflib.get_close_matches(wanted, sorted(set(known)), n=3, cutoff=0.0))


@dataclass(frozen=True)
class Notice:
    """One thing to warn of, such as an op or an output. All notices of one kind make a single warning."""

    kind: str
    """The warning, with {} where the subjects go."""
    subject: str


def merged(notices: Iterable[Notice]) -> list[str]:
    """One warning for each kind, which names its first few subjects and counts the rest."""
    subjects: dict[str, list[str]] = {}
    for notice in notices:
        subjects.setdefault(notice.kind, []).append(notice.subject)
    return [kind.replace("{}", listed(dict.fromkeys(found), 4), 1) for kind, found in subjects.items()]
