"""Splits [SIGNATURE/][INPUT=]PATH, whose names may themselves hold '/', ':' or '='."""

import os
from collections.abc import Sequence
from typing import Any

from quantkit.calibration.data.scripts import SCRIPT
from quantkit.calibration.runtime.program import Entry
from quantkit.errors import QuantkitError, listed


def by_entry(texts: Sequence[str], entries: Sequence[Entry]) -> dict[int | None, Any]:
    """For each entry point that is named (None if none is), a path or a dict of paths by input."""
    found: dict[int | None, dict[str | None, str]] = {}
    for text in texts:
        number, name, path = _split(text, entries)
        paths = found.setdefault(0 if len(entries) == 1 else number, {})
        if paths and (name is None or None in paths or name in paths):
            raise QuantkitError(
                f"{next(iter(paths.values()))} and {path} are samples for the same input. Give one source for each "
                "input, as INPUT=PATH, or list the files of several folders in a text file."
            )
        paths[name] = path
    return {number: paths.get(None, paths) for number, paths in found.items()}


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
    if "=" in text and _exists(text.partition("=")[2]):
        known = [
            f"{entry.signature}/{port.name}" if len(entries) > 1 else port.name
            for entry in entries
            for port in entry.inputs
        ]
        raise QuantkitError(f"The model has no input {text.partition('=')[0]}. Its inputs are {listed(known)}.")
    return None, None, text
