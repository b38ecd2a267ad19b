"""The start and end of the command's process. On a small model they take longer than the work."""

import gc
import os
import signal
import sys
from typing import NoReturn

from quantkit.calibration.runtime import process
from quantkit.cli.exit_codes import INTERRUPTED

_RUNNING_MODELS = {"quantize", "calibrate", "compare", "tune", "demo"}
# A graph is many small objects and little garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _workers_wanted(arguments: list[str]) -> int:
    """A guess, since the parser is not loaded yet. A wrong one costs only time."""
    if not _RUNNING_MODELS.intersection(arguments[:1]) or "--help" in arguments:
        return 0
    return 2 if "--data" in arguments and "--jobs" not in arguments else 1


def _keep_heap() -> None:
    """As in the workers. This process has started, so it is too late for the environment."""
    import ctypes

    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, process.HEAP_BYTES_KEPT)
        mallopt(_M_MMAP_THRESHOLD, process.LARGEST_HEAP_BLOCK)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers and drafts are cleaned up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads are never used, and spin when they start.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        for _ in range(_workers_wanted(sys.argv[1:])):
            process.give_back(process.Worker(sys.executable))  # It imports its runtime while we import the rest.
        _keep_heap()
        from quantkit.cli.main import run
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    status = run(sys.argv[1:])
    gc.freeze()  # Spares the collections at exit.
    sys.exit(status)
