"""Decoding on a few threads, a few files ahead of the reader."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

# Decoding only has to keep up with the workers that run the model, and more threads would take cores from them.
_MAX_THREADS = 4
T = TypeVar("T")


def map_ahead(function: Callable[[int], T], rows: Iterable[int]) -> Iterator[T]:
    """Like `map`. Unlike an executor's, it holds a bounded number of results."""
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads, "quantkit-decode")
    waiting: deque[Future[T]] = deque()
    try:
        for row in rows:
            waiting.append(pool.submit(function, row))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        # The garbage collector closes an abandoned reader on any thread, which may hold a lock that these ones need.
        pool.shutdown(wait=False, cancel_futures=True)
