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

from quantkit.errors import RuntimeFailure, listed, writing_scratch
from quantkit.runtime import worker

if TYPE_CHECKING:
    from quantkit.runtime.program import Program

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
# The parallelism comes from the number of workers.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# glibc would hand each large array back to the system, and fault its pages in again for the next. These trade some
# idle memory for that time. The second is the most that glibc accepts.
HEAP_BYTES_KEPT = 128 << 20
LARGEST_HEAP_BLOCK = 32 << 20
_KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(HEAP_BYTES_KEPT), "MALLOC_MMAP_THRESHOLD_": str(LARGEST_HEAP_BLOCK)}
# A wider pipe passes a shard with fewer context switches. This is the most that Linux allows by default.
_PIPE_BYTES = 1 << 20
# How much of a dead worker's stderr is searched for the cause, and how much of that is quoted.
_LOG_BYTES = 1 << 16
_QUOTED_CHARACTERS = 400
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def request_for(job: str, programs: Sequence[Program], payload: Any, timeout: float) -> dict[str, Any]:
    """The message that asks a worker for a job. `timeout` is for each call of a model, not for the whole job."""
    return {"job": job, "programs": [program.message for program in programs], "payload": payload, "timeout": timeout}


def result_of(reply: dict[str, Any], programs: Sequence[Program]) -> Any:
    """The result in a worker's reply. A failure is raised as RuntimeFailure, or as OSError if the disk is full."""
    if "error" not in reply:
        return reply["result"]
    if reply.get("errno") in NO_SPACE:
        raise OSError(reply["errno"], os.strerror(reply["errno"]))
    subject = " or ".join(dict.fromkeys(program.title for program in programs))
    runtimes = listed({program.runtime for program in programs})
    raise RuntimeFailure(f"{runtimes} cannot run {subject}: {reply['error'].strip()}")


class Worker:
    """A process that holds interpreters. It loads only one runtime, because they export the same symbols."""

    def __init__(self, python: str, runtime: str = "litert") -> None:
        self.python = python
        self.runtime = runtime
        self.loaded: list[str] = []
        """The paths of the models that it was last asked about, which it keeps."""
        with writing_scratch():
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # Another environment has its own packages, so only our own Python is given our search path.
        search_path = [folder for folder in sys.path if folder] if python == sys.executable else []
        try:
            self._process = subprocess.Popen(
                [python, "-c", _BOOTSTRAP, str(Path(worker.__file__)), runtime, *search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**_KEEP_HEAP, **os.environ, **_ONE_THREAD},
                # Ctrl-C is for the parent, which then ends its workers. Each system has its own way to say so.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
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
        """Send a request and wait for the reply. If the worker dies, the reply is an error that says how."""
        from quantkit.runtime.worker import wire  # It imports numpy, which must not delay the start.

        assert self._process.stdin and self._process.stdout
        self._log.seek(0)
        self._log.truncate()
        self.loaded = [program["path"] for program in request["programs"]]
        try:
            wire.send(self._process.stdin, request)
            return wire.receive(self._process.stdout)
        except (EOFError, OSError):  # A broken pipe is an invalid argument on Windows.
            return {"error": self._cause_of_death(request["timeout"])}
        except BaseException:
            self.kill()  # A half-sent message leaves the pipe unusable.
            raise

    def _cause_of_death(self, timeout: float) -> str:
        """Explain the worker's end from its exit status and the last lines that it printed."""
        status = self._process.wait()
        log_size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(log_size - _LOG_BYTES, 0))
        lines = self._log.read().decode(errors="replace").splitlines()
        # faulthandler ends a worker that passed its deadline, and leaves no sign of that but this line.
        if any("Timeout (" in line for line in lines):
            return f"one call took over {timeout:g} s. Look for a loop that never ends, or raise --timeout."
        complaints = [line for line in lines if line.strip() and not line.startswith("INFO")]
        quoted = "; ".join(complaints[-2:])[:_QUOTED_CHARACTERS]
        ending = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return f"the runtime {ending} ({quoted})." if quoted else f"the runtime {ending}."

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """End the process, and close its pipes and its log."""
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
    """Keep a worker for the next `borrow`, unless it has died."""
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
    # A forked child must not talk to its parent's workers.
    os.register_at_fork(after_in_child=_idle.clear)
