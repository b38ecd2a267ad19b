"""One worker process, and the pool of idle ones. It imports little, so that a worker can start early."""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantkit.calibration.runtime import worker
from quantkit.errors import RuntimeFailure, listed

if TYPE_CHECKING:
    from quantkit.calibration.runtime.program import Program

# Loads the worker package by its path, so the environment needs no quantkit and the caller no __main__ guard.
_BOOTSTRAP = """
import sys
sys.path[:] = sys.argv[3:] or [folder for folder in sys.path if folder]
import gc, importlib.util
gc.disable()
spec = importlib.util.spec_from_file_location("quantkit_worker", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("quantkit_worker.main").serve(sys.argv[2])
"""
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# glibc would hand each large array back to the system, and fault its pages in again for the next.
HEAP_BYTES_KEPT, LARGEST_HEAP_BLOCK = 128 << 20, 32 << 20
_KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(HEAP_BYTES_KEPT), "MALLOC_MMAP_THRESHOLD_": str(LARGEST_HEAP_BLOCK)}
_PIPE_BYTES = 1 << 20
_LOG_BYTES = 1 << 16
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def request_for(job: str, programs: Sequence[Program], payload: Any, timeout: float) -> dict[str, Any]:
    return {"job": job, "programs": [program.message for program in programs], "payload": payload, "timeout": timeout}


def result_of(reply: dict[str, Any], programs: Sequence[Program]) -> Any:
    if "error" not in reply:
        return reply["result"]
    if reply.get("errno") in NO_SPACE:
        raise OSError(reply["errno"], os.strerror(reply["errno"]))
    subject = " or ".join(program.title for program in programs)
    raise RuntimeFailure(f"{listed({p.runtime for p in programs})} cannot run {subject}: {reply['error']}")


class Worker:
    def __init__(self, python: str, runtime: str = "litert") -> None:
        self.python, self.runtime = python, runtime  # Runtimes export the same symbols, so a worker loads only one.
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        search_path = [folder for folder in sys.path if folder] if python == sys.executable else []
        try:
            self._process = subprocess.Popen(
                [python, "-c", _BOOTSTRAP, str(Path(worker.__file__)), runtime, *search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**_KEEP_HEAP, **os.environ, **_ONE_THREAD},
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
            )
        except OSError as error:
            self._log.close()
            raise RuntimeFailure(f"Cannot start {python}: {error.strerror}. Give the path of a Python.") from error
        self._widen_pipes()

    def _widen_pipes(self) -> None:
        if sys.platform == "linux":
            import fcntl

            for pipe in (self._process.stdin, self._process.stdout):
                assert pipe
                with contextlib.suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        from quantkit.calibration.runtime.worker import wire

        assert self._process.stdin and self._process.stdout
        self._log.seek(0)
        self._log.truncate()
        try:
            wire.send(self._process.stdin, request)
            return wire.receive(self._process.stdout)
        except (EOFError, BrokenPipeError):
            return {"error": self._cause_of_death(request["timeout"])}
        except BaseException:
            self.kill()  # A half-sent message leaves the pipe unusable.
            raise

    def _cause_of_death(self, timeout: float) -> str:
        status = self._process.wait()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        if any("Timeout (" in line for line in lines):
            return f"one call took over {timeout:g} s. Look for a loop that never ends, or raise --timeout."
        said = "; ".join([line for line in lines if not line.startswith("INFO")][-2:])
        ending = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return f"the runtime {ending}" + (f" ({said[:400]})" if said else "") + "."

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            assert stream
            with contextlib.suppress(OSError):
                stream.close()


_idle: list[Worker] = []
_lock = threading.Lock()


def borrow(python: str, runtime: str = "litert") -> Worker:
    """An idle worker if there is one, since starting one costs more than quantizing a small model."""
    with _lock:
        for candidate in _idle:
            if (candidate.python, candidate.runtime) == (python, runtime) and candidate.alive:
                _idle.remove(candidate)
                return candidate
    return Worker(python, runtime)


def give_back(borrowed: Worker) -> None:
    if not borrowed.alive:
        borrowed.close()
        return
    with _lock:
        _idle.append(borrowed)


@atexit.register
def close_idle() -> None:
    with _lock:
        while _idle:
            _idle.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
