"""Decoding on a few threads, a few files ahead of the reader."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from quantkit.runtime.runner import map_in_order

# Decoding only has to keep up with the workers that run the model, and more threads would take cores from them.
_MAX_THREADS = 4
T = TypeVar("T")


def map_ahead(function: Callable[[int], T], rows: Iterable[int]) -> Iterator[T]:
    """Like `map`. Unlike an executor's, it holds a bounded number of results."""
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads, "quantkit-decode")
    try:
        yield from map_in_order(pool, 2 * threads, function, rows)
    finally:
        # The garbage collector closes an abandoned reader on any thread, which may hold a lock that these ones need.
        pool.shutdown(wait=False, cancel_futures=True)
