"""Decides which of a model's signatures a sample, or each call of one, is for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantkit.data.records import LABEL_KEYS
from quantkit.errors import QuantkitError, listed
from quantkit.runtime.program import Program


def addressed(value: Any, default: int | None, program: Program, where: str) -> tuple[int, Any]:
    """The entry point and the inputs of a value, which may be a (signature, inputs) pair as TFLiteConverter takes.

    A value that names no signature goes to `default`, or else to the only signature that has its inputs' names.
    """
    if is_addressed(value):
        signature, inputs = value
        signatures = [entry.signature for entry in program.entries]
        if signatures == [None]:
            return 0, inputs
        if signature not in signatures:
            raise QuantkitError(f"{where} is for the signature {signature}; the model has {listed(signatures)}.")
        return signatures.index(signature), inputs
    number = entry_with_inputs(value, program) if default is None else default
    if number is None:
        raise which_signature(program)
    return number, value


def is_addressed(value: Any) -> bool:
    """Whether it is a (signature, inputs) pair. A text with its label is a pair too, but ends in a single value."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and not np.isscalar(value[1])


def entry_with_inputs(value: Any, program: Program) -> int | None:
    """The one entry point whose inputs are the keys of this dict, if it is a dict and there is just one."""
    if not isinstance(value, Mapping):
        return None
    given = set(value) - set(LABEL_KEYS)
    matches = [n for n, entry in enumerate(program.entries) if given == {port.name for port in entry.inputs}]
    return matches[0] if len(matches) == 1 else None


def which_signature(program: Program) -> QuantkitError:
    """The error for samples that could be for any of several signatures."""
    return QuantkitError(
        f"The model has the signatures {listed(entry.signature for entry in program.entries)}. Say which one the "
        "samples are for: --data SIGNATURE/=PATH for each, or in Python a dict by signature or (signature, inputs) "
        "pairs."
    )
