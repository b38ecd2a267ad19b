"""The start and end of the command's process: its signals, its standard streams and its first workers.

On a small model these take longer than the work, so this module imports the rest of quantkit as late as it can.
"""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

from quantkit.cli.exit_codes import BAD_INPUT, INTERRUPTED

_COMMANDS_THAT_RUN_MODELS = {"quantize", "calibrate", "compare", "tune", "sweep", "demo"}
# A graph is many small objects and little garbage, so Python's default of 700 spends time and frees nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# The numbers of two of mallopt's settings, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def main() -> NoReturn:
    """Run the command that `sys.argv` gives, and exit with its status."""
    _on_interrupt(_exit_at_once)
    stdout = _guard_streams()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads are never used, and spin when they start.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _start_workers(_workers_wanted(sys.argv[1:]))
    _keep_heap()
    from quantkit.cli.main import run

    try:
        _on_interrupt(signal.default_int_handler)  # From here on, there are workers and drafts to clean up.
        status = run(sys.argv[1:])
        _on_interrupt(signal.SIG_IGN)
    except KeyboardInterrupt:  # A second one, which came while the first was reported.
        _exit_at_once()
    sys.stdout.flush()
    if stdout and stdout.failure:
        sys.stderr.write(f"Error: Cannot print the result: {stdout.failure.strerror}. Output files are not affected.\n")
        status = max(status, BAD_INPUT)
    gc.freeze()  # This spares the collections at exit.
    sys.exit(status)


def _on_interrupt(handler: Callable[..., Any] | signal.Handlers) -> None:
    """Handle Ctrl-C and a request to terminate alike. A shell's background job keeps ignoring Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _exit_at_once(*_: object) -> NoReturn:
    """An exception raised inside an import can be swallowed, or come out as an ImportError, so none is raised."""
    try:
        os.write(2, b"Error: Interrupted.\n")
    finally:
        os._exit(INTERRUPTED)


class _GuardedOutput(io.FileIO):
    """A redirected stream whose failure does not stop the command half way. What cannot be written is dropped."""

    failure: OSError | None = None
    """Why output was lost, unless its reader just stopped reading, as `head` does."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Windows reports a closed pipe as an invalid argument, so there the kind of stream has to tell.
            reader_left = isinstance(error, BrokenPipeError) or (sys.platform == "win32" and not self.seekable())
            if not reader_left:
                self.failure = error
            return len(data)


def _guard_streams() -> _GuardedOutput | None:
    """Make stdout and stderr safe to write to, even if closed or full. Returns stdout's guard, if it needs one."""
    # The next file to be opened would take a closed stream's number, and receive what was meant for that stream.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, guard = _guarded(sys.stdout, 1)
    sys.stderr, _ = _guarded(sys.stderr, 2)
    return guard


def _guarded(stream: TextIO | None, descriptor: int) -> tuple[TextIO, _GuardedOutput | None]:
    if stream is not None and stream.isatty():
        return stream, None
    guard = _GuardedOutput(descriptor, "w", closefd=False)
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(guard), encoding, "backslashreplace", line_buffering=True), guard


def _workers_wanted(arguments: list[str]) -> int:
    """A guess, since the parser is not loaded yet. A wrong one costs only time."""
    if not _COMMANDS_THAT_RUN_MODELS.intersection(arguments[:1]) or "--help" in arguments:
        return 0
    return 2 if "--data" in arguments and "--jobs" not in arguments else 1


def _start_workers(count: int) -> None:
    """They import their runtime while this process imports the rest of quantkit."""
    from quantkit.errors import QuantkitError
    from quantkit.runtime import process

    try:
        for _ in range(count):
            process.give_back(process.Worker(sys.executable))
    except QuantkitError:
        return  # The command meets the same failure when it needs a worker, and reports it.


def _keep_heap() -> None:
    """Make glibc keep freed memory, as the workers' environment does for them."""
    import ctypes

    from quantkit.runtime import process

    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, process.HEAP_BYTES_KEPT)
        mallopt(_M_MMAP_THRESHOLD, process.LARGEST_HEAP_BLOCK)
