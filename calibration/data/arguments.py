"""Splits [SIGNATURE/][INPUT=]PATH, whose names may themselves hold '/', ':' or '='."""

import os
from collections.abc import Sequence
from typing import Any

from quantkit.calibration.data.binding import supplied
from quantkit.calibration.data.constants import is_constant, parse_constant
from quantkit.calibration.data.scripts import SCRIPT
from quantkit.calibration.runtime.program import Entry
from quantkit.errors import QuantkitError, listed


def by_entry(texts: Sequence[str], entries: Sequence[Entry]) -> dict[int | None, Any]:
    """For each entry point that is named (None if none is), a path, or a dict of paths and constants by input."""
    found: dict[int | None, dict[str | None, Any]] = {}
    for text in texts:
        number, name, path = _split(text, entries)
        sources = found.setdefault(0 if len(entries) == 1 else number, {})
        if name in sources:
            raise _same_input(sources[name], path)
        constant = None if name is None or _exists(path) else parse_constant(path)
        sources[name] = path if constant is None else constant
    return {number: _combined(sources, entries[number or 0]) for number, sources in found.items()}


def _combined(sources: dict[str | None, Any], entry: Entry) -> Any:
    """A path with no input's name stands alone, or is for the one input that constants leave."""
    if None not in sources:
        return sources
    unnamed = sources.pop(None)
    if not sources:
        return unnamed
    left = [entry.inputs[position].name for position in supplied(entry) if entry.inputs[position].name not in sources]
    if len(left) != 1 or not all(map(is_constant, sources.values())):
        raise _same_input(unnamed, next(iter(sources.values())))
    return {left[0]: unnamed, **sources}


def _same_input(first: object, second: object) -> QuantkitError:
    return QuantkitError(
        f"{first} and {second} are samples for the same input. Give one source for each input, as INPUT=PATH, or "
        "list the files of several folders in a text file."
    )


def _exists(path: str) -> bool:
    script = SCRIPT.fullmatch(path)
    return os.path.exists(os.path.expanduser(path)) or bool(script and os.path.exists(script[1]))


def _split(text: str, entries: Sequence[Entry]) -> tuple[int | None, str | None, str]:
    if _exists(text):
        return None, None, text
    prefixes: list[tuple[str, int, str | None]] = []
    for number, entry in enumerate(entries):
        scopes = ["", f"{entry.signature}/"] if entry.signature is not None else [""]
        for port in entry.inputs:
            names = {port.name, port.tensor_name} - {""}
            prefixes += [(f"{scope}{name}=", number, port.name) for scope in scopes for name in names]
        prefixes += [(f"{scope}{mark}", number, None) for scope in scopes[1:] for mark in ("=", "")]
    prefixes = [prefix for prefix in prefixes if text.startswith(prefix[0])]
    if prefixes:
        longest = max(len(prefix) for prefix, _, _ in prefixes)
        meanings = {(number, name) for prefix, number, name in prefixes if len(prefix) == longest}
        if len(numbers := sorted({number for number, _ in meanings})) > 1:
            signatures = listed(entries[number].signature for number in numbers)
            raise QuantkitError(f"{text} fits the signatures {signatures}. Write SIGNATURE/{text}.")
        number, name = min(meanings, key=str)
        if name is not None or "=" not in text[longest:] or _exists(text[longest:]):
            return number, name, text[longest:]
    after = text.partition("=")[2]
    if "=" in text and (_exists(after) or parse_constant(after) is not None):
        known = [
            f"{entry.signature}/{port.name}" if len(entries) > 1 else port.name
            for entry in entries
            for port in entry.inputs
        ]
        raise QuantkitError(f"The model has no input {text.partition('=')[0]}. Its inputs are {listed(known)}.")
    return None, None, text
