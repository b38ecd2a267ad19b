"""The worker's request loop."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import shutil
import sys
import threading
import time
from typing import Any, NoReturn

from . import decoder, wire
from .deadline import Deadline
from .engines import RUNTIME_MODULES
from .jobs import JOBS
from .loaded import Loaded

# How soon a worker notices that its parent is gone.
_WATCH_SECONDS = 0.2


class _ParentWatch:
    """A parent that was killed cannot clean up, so the worker does: it removes the scratch folder and exits."""

    def __init__(self) -> None:
        self.scratch: str | None = None
        # On Windows the parent's id never changes, so a busy worker notices only when it tries to reply.
        if sys.platform != "win32":
            threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def _watch(self, parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        self.clean_up_and_exit()

    def clean_up_and_exit(self) -> NoReturn:
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
        os._exit(0)


def _cache_key(program: dict[str, Any]) -> tuple[str, bool, int, str, bool]:
    """All that decides how a program is loaded."""
    return program["token"], program["xnnpack"], program["threads"], program["runtime"], decoder.suits(program)


def _answer(request: dict[str, Any], cache: dict[Any, Loaded]) -> Any:
    """Run a request's job. Only its models stay loaded, since the next request most likely wants the same."""
    deadline = Deadline(request["timeout"])
    try:
        wanted = {_cache_key(program) for program in request["programs"]}
        for stale in cache.keys() - wanted:
            del cache[stale]
        models = []
        for program in request["programs"]:
            key = _cache_key(program)
            if key not in cache:
                cache[key] = Loaded(program, deadline, request.get("scratch"))
            model = cache[key]
            model.deadline = deadline
            model.program = program  # The same file may be called through other entries.
            models.append(model)
        return JOBS[request["job"]](models, request["payload"])
    finally:
        deadline.cancel()


def serve(runtime: str) -> None:
    """Answer the requests on stdin until the parent closes it."""
    # Runtimes print to stdout, so replies move to a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    parent_watch = _ParentWatch()
    with contextlib.suppress(Exception):  # The first request meets the same failure, and reports it.
        importlib.import_module(RUNTIME_MODULES[runtime])
    gc.freeze()
    gc.enable()  # It was off for the imports.
    cache: dict[Any, Loaded] = {}
    try:
        while True:
            request = wire.receive(sys.stdin.buffer)
            parent_watch.scratch = request.get("scratch")
            try:
                reply = {"result": _answer(request, cache)}
            except Exception as error:
                cache.clear()
                reply = {"error": str(error) or type(error).__name__, "errno": getattr(error, "errno", None)}
            wire.send(replies, reply)
    except (EOFError, BrokenPipeError):
        parent_watch.clean_up_and_exit()
