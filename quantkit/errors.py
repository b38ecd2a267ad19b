"""The errors that users read."""

import difflib
from collections.abc import Iterable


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


def near_names(wanted: str, known: Iterable[str]) -> str:
    """The three known names that are most like a misspelled one."""
    return listed(difflib.get_close_matches(wanted, sorted(set(known)), n=3, cutoff=0.0))
