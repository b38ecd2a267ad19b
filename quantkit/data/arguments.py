"""Splits [SIGNATURE/][INPUT=]PATH, whose names may themselves hold '/', ':' or '='."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from quantkit.data.input_order import supplied
from quantkit.data.joining import is_constant, parse_constant
from quantkit.data.scripts import SCRIPT
from quantkit.errors import QuantkitError, listed
from quantkit.runtime.program import Entry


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
    """Whether it names a file or a folder, or a function in a script that exists."""
    script = SCRIPT.fullmatch(path)
    return os.path.exists(os.path.expanduser(path)) or bool(script and os.path.exists(script[1]))


class _Prefix(NamedTuple):
    """One way to name an input, or all the inputs of a signature, in front of a path."""

    text: str
    entry: int
    input: str | None


def _prefixes(entries: Sequence[Entry]) -> Iterator[_Prefix]:
    """Every prefix that this model's names allow."""
    for number, entry in enumerate(entries):
        scopes = [""]
        if entry.signature is not None:
            scopes.append(f"{entry.signature}/")
            yield _Prefix(f"{entry.signature}/=", number, None)
            yield _Prefix(f"{entry.signature}/", number, None)
        for port, scope in itertools.product(entry.inputs, scopes):
            for name in {port.name, port.tensor_name} - {""}:
                yield _Prefix(f"{scope}{name}=", number, port.name)


def _split(text: str, entries: Sequence[Entry]) -> tuple[int | None, str | None, str]:
    """The entry point, the input and the path. The longest prefix wins, and a path that exists is never split."""
    if _exists(text):
        return None, None, text
    if matches := [prefix for prefix in _prefixes(entries) if text.startswith(prefix.text)]:
        length = max(len(prefix.text) for prefix in matches)
        longest = [prefix for prefix in matches if len(prefix.text) == length]
        if len(numbers := sorted({prefix.entry for prefix in longest})) > 1:
            signatures = listed(entries[number].signature for number in numbers)
            raise QuantkitError(f"{text} fits the signatures {signatures}. Write SIGNATURE/{text}.")
        prefix = min(longest, key=lambda prefix: repr(prefix.input))
        path = text[length:]
        # After a bare signature, an = means that the input's name was mistyped.
        if prefix.input is not None or "=" not in path or _exists(path):
            return prefix.entry, prefix.input, path
    name, equals, path = text.partition("=")
    if equals and (_exists(path) or parse_constant(path) is not None):
        raise QuantkitError(f"The model has no input {name}. Its inputs are {listed(_input_names(entries))}.")
    return None, None, text


def _input_names(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        scope = f"{entry.signature}/" if len(entries) > 1 else ""
        yield from (scope + port.name for port in entry.inputs)
