"""Arithmetic on arrays. Knows numpy and nothing else."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
