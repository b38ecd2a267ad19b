"""The worker's request loop."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

from . import wire
from .deadline import Deadline
from .jobs import JOBS
from .loaded import Loaded


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _answer(request: dict[str, Any], cache: dict[Any, Loaded]) -> Any:
    deadline = Deadline(request["timeout"])
    try:
        wanted = {
            (program["token"], program["xnnpack"], program["runtime"]): program for program in request["programs"]
        }
        for stale in cache.keys() - wanted.keys():
            del cache[stale]
        models = []
        for program in request["programs"]:
            key = (program["token"], program["xnnpack"], program["runtime"])
            if key not in cache:
                cache[key] = Loaded(program, deadline)
            cache[key].deadline, cache[key].program = deadline, program
            models.append(cache[key])
        return JOBS[request["job"]](models, request["payload"])
    finally:
        deadline.cancel()


def serve() -> None:
    # Runtimes print to stdout, so replies move to a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    cache: dict[Any, Loaded] = {}
    while True:
        try:
            request = wire.receive(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        try:
            reply = {"result": _answer(request, cache)}
        except Exception as error:
            cache.clear()
            reply = {"error": str(error) or type(error).__name__, "kind": type(error).__name__}
        wire.send(replies, reply)
