"""Turns a failure into its cause, when that lies in the user's model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from quantkit.calibration.errors import QuantkitError, RuntimeFailure
from quantkit.calibration.running.program import Port, Program
from quantkit.calibration.samples.sample import Sample
from quantkit.graph.source import Source
from quantkit.kernels import Array
from quantkit.plan.refusals import NO_CALIBRATION_SCHEMES

_MISSING_OP = re.compile(r"unresolved custom op: ([^\s]+?)\.(?:\s|$|See)|\((Flex\w+)\) failed")


def missing_op(failure: RuntimeFailure) -> str | None:
    found = _MISSING_OP.search(str(failure))
    return found and (found[1] or found[2])


def made_up_samples(program: Program) -> list[Sample]:
    """Inputs inside the domain of most ops, for running a model when the user gave none."""
    random = np.random.default_rng(0)

    def value(port: Port) -> Array:
        if port.dtype == "string":
            return np.full(port.shape, b"a")
        if port.scale or port.dtype.startswith("float"):
            return random.uniform(0.1, 1, port.shape).astype(np.float32)
        return np.zeros(port.shape, port.dtype)

    return [Sample(number, (tuple(map(value, entry.inputs)),)) for number, entry in enumerate(program.entries)]


@contextmanager
def explaining_failures(source: Source) -> Iterator[None]:
    try:
        yield
    except RuntimeFailure as failure:
        if name := missing_op(failure):
            raise QuantkitError(
                f"{source.title} uses the custom op {name}, which the runtime lacks, so it cannot be run on samples. "
                f"{NO_CALIBRATION_SCHEMES} need no calibration: use one of them without --data."
            ) from failure
        raise
