"""The time and memory of a whole command."""

import contextlib
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

LONGEST_FAILURE = 70
_SAMPLING_SECONDS = 0.02


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float
    """The peak of the summed proportional set size of the process tree."""
    failure: str = ""


def _tree_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


def cost_of(command: Sequence[object], watch_memory: bool = True, output: Path | None = None) -> Cost:
    """Watching memory takes a share of a core, so time a command in a run that does not.

    A status of 1 is no failure if `output` was written, since a damaged model is a result to measure too.
    """
    if output:
        output.unlink(missing_ok=True)
    peak = 0
    done = threading.Event()

    def watch(root: psutil.Process) -> None:
        nonlocal peak
        while not done.wait(_SAMPLING_SECONDS):
            peak = max(peak, _tree_bytes(root))

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=log)
        if watch_memory:
            threading.Thread(target=watch, args=(process,)).start()
        try:
            status = process.wait()
        finally:
            done.set()
        seconds = time.perf_counter() - start
        log.seek(0)
        last_words = (log.read().strip().splitlines() or [""])[-1][:LONGEST_FAILURE]
    if status == 1 and output and output.exists():
        status = 0
    return Cost(seconds, peak / 2**20, "" if not status else "crashes" if status < 0 else f"fails: {last_words}")
