"""Waits for work that other threads or machines do, in a way that can always be ended."""

import threading
from concurrent.futures import CancelledError, Future, wait
from typing import TypeVar

# How soon a wait ends when it should. Even a signal needs this, since one that comes just as a wait begins is missed.
_POLL_SECONDS = 0.2

_Result = TypeVar("_Result")


def awaited(future: Future[_Result], abandoned: threading.Event | None = None) -> _Result:
    """Like `future.result`, but Ctrl-C always ends the wait. So does `abandoned`, which cancels the future."""
    while not future.done():
        if abandoned and abandoned.is_set():
            future.cancel()
            raise CancelledError
        wait([future], _POLL_SECONDS)
    return future.result()
