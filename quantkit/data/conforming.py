"""Gives an array the shape and the type of an input, or says why it cannot have them."""

from collections.abc import Sequence

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.runtime.program import Port


class Misfit(QuantkitError):
    """An array has another shape than its input."""


def misfit(array: Array, port: Port, where: str) -> Misfit:
    """The error for an array of the wrong shape, with a hint if only the order of its axes is wrong."""
    only_moved = sorted(_squeezed(array.shape)) == sorted(_squeezed(port.shape))
    return Misfit(
        f"{where} has the shape {list(array.shape)}, but the input {port.name} takes {list(port.shape_signature)}. "
        f"Put samples on the first axis, each in the input's shape{', with the channels moved' if only_moved else ''}."
    )


def as_one_call(array: Array, port: Port) -> Array | None:
    """The array as one call's input, with any axes of length 1 that it left out. None if it does not fit."""
    wanted = port.shape_signature
    for shape in (array.shape, (1, *array.shape), (1, *array.shape, 1), (*array.shape, 1)):
        if len(shape) == len(wanted) and all(size in (got, -1) for got, size in zip(shape, wanted, strict=True)):
            return array.reshape(shape)
    if _squeezed(array.shape) == _squeezed(port.shape):
        return array.reshape(port.shape)
    return None


def as_calls(array: Array, port: Port, prefer_steps: bool = False) -> list[Array] | None:
    """The array as the input of one call or, along its first axis, of several. None if it fits neither way.

    With a free batch axis it may fit both ways. It is then one call, unless `prefer_steps` is set.
    """
    whole = as_one_call(array, port)
    rows_fit = array.ndim > 0 and len(array) > 1 and as_one_call(np.asarray(array[0]), port) is not None
    fills_free_axis = whole is not None and whole.ndim > 1 and len(whole) != port.shape[0]
    if rows_fit and (whole is None or (prefer_steps and fills_free_axis)):
        steps = (as_one_call(np.asarray(row), port) for row in array)
        return [step for step in steps if step is not None]
    return None if whole is None else [whole]


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def converted(array: Array, port: Port, name: str, as_real: bool = False) -> Array:
    """A copy in the input's type, or in float32 for real values that a worker will quantize or we will normalize.

    It is always a copy, since a generator may refill one buffer while earlier samples still wait for a worker.
    """
    if port.dtype == "string":
        return _as_bytes(array)
    where = f"{name} (input {port.name})"
    if array.dtype.kind not in "biuf" and array.dtype != port.dtype:
        raise QuantkitError(f"{where} holds {array.dtype.name} values. Give numbers.")
    if not array.size:
        raise QuantkitError(f"{where} is empty. Leave that sample out.")
    # An array of a quantized input's own type holds its stored integers. Any other holds real values.
    to_float32 = as_real or (port.scale and array.dtype != port.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype("float32" if to_float32 else port.dtype, order="C")
    if result.dtype.kind == "f":
        if not result.max() < np.inf:  # Negative infinity is allowed, since attention masks are written with it.
            found = "NaN" if np.isnan(result).any() else "infinity"
            raise QuantkitError(f"{where} holds {found}. Remove that sample or fix its preprocessing.")
    elif not np.array_equal(result, array):
        raise QuantkitError(f"{where} holds values that {port.dtype} cannot. Give whole numbers in that type's range.")
    return result


def _as_bytes(array: Array) -> Array:
    if array.dtype.kind == "O":  # TensorFlow keeps its strings as Python objects.
        array = np.array(array.tolist())
    return np.char.encode(array) if array.dtype.kind == "U" else array
