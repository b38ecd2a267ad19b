"""Decides which of a model's signatures a sample, or each call of one, is for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantkit.data.records import LABEL_KEYS
from quantkit.errors import QuantkitError, listed
from quantkit.graph.links import chain_of
from quantkit.runtime.program import Entry, Program


def addressed(value: Any, default: int | None, program: Program, where: str) -> tuple[int, Any]:
    """The entry point and the inputs of a value, which may be a (signature, inputs) pair as TFLiteConverter takes.

    A value that names no signature goes to the only signature that has its inputs' names, or else to `default`.
    """
    if is_addressed(value):
        signature, inputs = value
        signatures = [entry.signature for entry in program.entries]
        if signatures == [None]:
            return 0, inputs
        if signature not in signatures:
            raise QuantkitError(f"{where} is for the signature {signature}; the model has {listed(signatures)}.")
        return signatures.index(signature), inputs
    number = entry_for(value, default, program)
    if number is None:
        raise which_signature(program)
    return number, value


def is_addressed(value: Any) -> bool:
    """Whether it is a (signature, inputs) pair. A text with its label is a pair too, but ends in a single value."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and not np.isscalar(value[1])


def entry_for(value: Any, default: int | None, program: Program) -> int | None:
    """The one entry point whose inputs are the keys of this dict, if nothing firmer than a chain chose the default."""
    if not isinstance(value, Mapping) or default not in (None, *chain_of(program.entries)[:1]):
        return default
    given = set(value) - set(LABEL_KEYS)
    matches = [number for number, entry in enumerate(program.entries) if given in _ways_to_name(entry)]
    return matches[0] if len(matches) == 1 and default not in matches else default


def _ways_to_name(entry: Entry) -> tuple[set[str], set[str]]:
    """The names of all its inputs, and of those that no other signature feeds."""
    own = (port for position, port in enumerate(entry.inputs) if position not in entry.from_others)
    return {port.name for port in entry.inputs}, {port.name for port in own}


def which_signature(program: Program) -> QuantkitError:
    """The error for samples that could be for any of several signatures."""
    return QuantkitError(
        f"The model has the signatures {listed(entry.signature for entry in program.entries)}. Say which one the "
        "samples are for: --data SIGNATURE/=PATH for each, or in Python a dict by signature or (signature, inputs) "
        "pairs."
    )
