"""Turns a failure into its cause, when that lies in the user's model."""

import itertools
import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantkit import data
from quantkit.errors import InternalError, QuantkitError, RuntimeFailure, listed
from quantkit.formats.importer import import_model
from quantkit.formats.programs import source_program
from quantkit.formats.source import Source
from quantkit.kernels import Array
from quantkit.passes.sizes import DYNAMIC_SIZE
from quantkit.plan.advice import NO_CALIBRATION, Adviser
from quantkit.plan.requests import quantizes_activations
from quantkit.recipe import Recipe
from quantkit.runtime.program import Call, Port, Program, Sample
from quantkit.runtime.runner import Runner

# An error spells a line break in the runtime's words as an escape.
_MISSING_OP = re.compile(r"unresolved custom op: ([^\s]+?)\.(?:\s|\\n|$|See)|\((Flex\w+)\) failed")
# A lone integer input may be an index, a length or a sample rate, and each is valid at one of these.
_SETTINGS = (0, 1, 16000)


def missing_op(failure: RuntimeFailure) -> str | None:
    """The custom op that the runtime lacks, if that is why it failed. The runtime says so only in words."""
    found = _MISSING_OP.search(str(failure))
    return found and (found[1] or found[2])


def made_up_samples(program: Program, setting: int = 0, dynamic_size: int = 1) -> list[Sample]:
    """Inputs inside the domain of most ops, for running a model when the user gave none.

    Integer inputs are zero, which is a valid index, except that one with a single value gets `setting`.
    A dynamic axis other than the batch gets at least `dynamic_size`.
    """
    random = np.random.default_rng(0)

    def value(port: Port) -> Array:
        port.check_feedable()
        shape = [
            max(size, dynamic_size) if axis in _dynamic_axes(port) else size for axis, size in enumerate(port.shape)
        ]
        if port.dtype == "string":
            return np.full(shape, b"a")
        if port.scale or port.dtype.startswith("float"):
            return np.asarray(0.1 + 0.9 * random.random(shape, np.float32), np.float32)
        return np.full(shape, setting if _is_setting(port) else 0, port.dtype)

    return [Sample((Call(number, tuple(map(value, entry.inputs))),)) for number, entry in enumerate(program.entries)]


def run_on_made_up_samples(runner: Runner, program: Program, reference: Program) -> list[Sample]:
    """Run the program on inputs made up for the reference, and return them. If none work, raise the first failure."""
    ports = [port for entry in reference.entries for port in entry.inputs]
    settings = _SETTINGS if any(map(_is_setting, ports)) else _SETTINGS[:1]
    # A dynamic axis is stored as 1. An image must be larger than its windows, and a cache hold the longest prefill.
    longest = max((max(port.shape, default=0) for port in ports if "int" in port.dtype and not port.scale), default=0)
    sizes = (1, max(longest, DYNAMIC_SIZE)) if any(map(_dynamic_axes, ports)) else (1,)
    failures = []
    for setting, size in itertools.product(settings, sizes):
        samples = made_up_samples(reference, setting, size)
        try:
            list(runner.predict([program], samples))
        except RuntimeFailure as failure:
            failures.append(failure)
        else:
            return samples
    raise failures[0]


def _dynamic_axes(port: Port) -> list[int]:
    return [axis for axis, size in enumerate(port.shape_signature) if axis and size == -1]


def _is_setting(port: Port) -> bool:
    return port.dtype in ("int32", "int64") and not port.scale and math.prod(port.shape) == 1


@contextmanager
def explaining_failures(source: Source, recipe: Recipe, timeout: float | None = None) -> Iterator[None]:
    """Turn any failure inside into a QuantkitError that says whose fault it is."""
    try:
        yield
    except RuntimeFailure as failure:
        if name := missing_op(failure):
            raise _cannot_run(source, name, recipe) from failure
        raise
    except (QuantkitError, OSError, Warning):
        raise
    except MemoryError as error:
        raise QuantkitError(
            f"There is not enough memory for {source.title}. Each worker holds a copy, so fewer need less."
        ) from error
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get("__package__") == data.__name__ for frame, _ in frames):
            raise  # It arose in reading samples, so it may be from the user's own loader.
        raise _blamed(source, error, timeout) from error


def _cannot_run(source: Source, op: str, recipe: Recipe) -> QuantkitError:
    fault = f"{source.title} uses the custom op {op}, which the runtime lacks, so it cannot be run on samples."
    if not quantizes_activations(recipe):
        return QuantkitError(f"{fault} Its weights can be quantized without any: leave out --data.")
    if schemes := Adviser(recipe).open(*NO_CALIBRATION):
        fault += f" These need no calibration, so use one without --data: {listed(schemes)}."
    return QuantkitError(fault)


def _blamed(source: Source, error: Exception, timeout: float | None) -> QuantkitError:
    """The passes assume a model that the runtime accepts, so the runtime says whose fault it is."""
    if refusal := _runtime_refusal(source, timeout):
        return QuantkitError(f"{source.title} is not a valid model. Export it again.", refusal)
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
