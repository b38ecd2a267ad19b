"""Turns a failure into its cause, when that lies in the user's model."""

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantkit.calibration import data
from quantkit.calibration.runtime.program import Port, Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Call, Sample
from quantkit.errors import InternalError, QuantkitError, RuntimeFailure
from quantkit.formats.importer import import_model
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.kernels import Array
from quantkit.plan.refusals import NO_CALIBRATION_SCHEMES

_MISSING_OP = re.compile(r"unresolved custom op: ([^\s]+?)\.(?:\s|$|See)|\((Flex\w+)\) failed")
# A lone integer input may be an index, a length or a sample rate, and each is valid at one of these.
_SETTINGS = (0, 1, 16000)


def missing_op(failure: RuntimeFailure) -> str | None:
    """The custom op that the runtime lacks, if that is why it failed. The runtime says so only in words."""
    found = _MISSING_OP.search(str(failure))
    return found and (found[1] or found[2])


def made_up_samples(program: Program, setting: int = 0) -> list[Sample]:
    """Inputs inside the domain of most ops, for running a model when the user gave none.

    Integer inputs are zero, which is a valid index, except that one with a single value gets `setting`.
    """
    random = np.random.default_rng(0)

    def value(port: Port) -> Array:
        port.check_feedable()
        if port.dtype == "string":
            return np.full(port.shape, b"a")
        if port.scale or port.dtype.startswith("float"):
            return np.asarray(0.1 + 0.9 * random.random(port.shape, np.float32), np.float32)
        return np.full(port.shape, setting if _is_setting(port) else 0, port.dtype)

    return [Sample((Call(number, tuple(map(value, entry.inputs))),)) for number, entry in enumerate(program.entries)]


def run_on_made_up_samples(runner: Runner, program: Program, reference: Program) -> list[Sample]:
    """Run the program on inputs made up for the reference, and return them. If none work, raise the first failure."""
    failures = []
    for setting in _SETTINGS:
        samples = made_up_samples(reference, setting)
        try:
            list(runner.predict([program], samples))
        except RuntimeFailure as failure:
            failures.append(failure)
            if not any(_is_setting(port) for entry in reference.entries for port in entry.inputs):
                break
        else:
            return samples
    raise failures[0]


def _is_setting(port: Port) -> bool:
    return port.dtype in ("int32", "int64") and not port.scale and math.prod(port.shape) == 1


@contextmanager
def explaining_failures(source: Source, timeout: float | None = None) -> Iterator[None]:
    """Turn any failure inside into a QuantkitError that says whose fault it is."""
    try:
        yield
    except RuntimeFailure as failure:
        if name := missing_op(failure):
            raise QuantkitError(
                f"{source.title} uses the custom op {name}, which the runtime lacks, so it cannot be run on samples. "
                f"{NO_CALIBRATION_SCHEMES} need no calibration: use one of them without --data."
            ) from failure
        raise
    except (QuantkitError, OSError, Warning):
        raise
    except MemoryError as error:
        raise QuantkitError(f"There is not enough memory for {source.title}. Use fewer --jobs.") from error
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get("__package__") == data.__name__ for frame, _ in frames):
            raise  # It arose in reading samples, so it may be from the user's own loader.
        raise _blamed(source, error, timeout) from error


def _blamed(source: Source, error: Exception, timeout: float | None) -> QuantkitError:
    """The passes assume a model that the runtime accepts, so the runtime says whose fault it is."""
    if refusal := _runtime_refusal(source, timeout):
        return QuantkitError(f"{source.title} is not a valid model. Export it again.\n{refusal}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return InternalError(
        f"quantkit failed on {source.title}, through a fault of its own: {type(error).__name__}: {error} "
        f"({Path(frame.filename).name}, line {frame.lineno}). Please report this."
    )


def _runtime_refusal(source: Source, timeout: float | None) -> RuntimeFailure | None:
    """The runtime's reason for refusing the model whatever its inputs are.

    The model is loaded and not run, since a valid one can fail on made-up values, such as an index or a sample rate.
    """
    model = import_model(source)
    # An image of any size is stored as 1 by 1, at which a valid model's ops need not fit together.
    has_real_sizes = all(-1 not in tensor.dimensions[1:] for tensor in model.subgraphs[0].inputs)
    try:
        with Runner(1, timeout) as runner:
            program = source_program(source, model, runner)
            if has_real_sizes:
                runner.ask("shapes", [program], {"subgraphs": [], "run": False})
            else:
                runner.ask("forget", [program], None)
    except RuntimeFailure as failure:
        return None if missing_op(failure) else failure
    return None
