"""Keeps the memory of a mapped model file small."""

import mmap

import numpy as np

from quantkit.kernels import Array


def release_pages(array: Array) -> None:
    """Tell the system that a mapped file's pages are done with, so that converted weights do not pile up."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and array.nbytes >= 1 << 20 and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
