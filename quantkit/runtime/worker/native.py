"""Dealing with the runtimes' compiled code: how it takes a path, gives a result, and what it prints."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

# Enough for a runtime's reason, and little enough to read in an error message.
_REASON_CHARACTERS = 400


def opens_by_path(path: str) -> bool:
    """Whether a runtime can open this file itself. If not, it must be given the contents, which costs a copy.

    The runtimes hand the path's UTF-8 bytes to the system. Windows reads those in its legacy code page, and elsewhere
    the file's name may be in another encoding.
    """
    return path.isascii() or (sys.platform != "win32" and path.encode("utf-8", "replace") == os.fsencode(path))


def read_model(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def read_buffer(buffer: Any) -> Any:
    """The values in one of CompiledModel's buffers."""
    details = buffer.get_tensor_details()
    return buffer.read(math.prod(details["shape"]), details["dtype"]).reshape(details["shape"])


def is_error(line: str) -> bool:
    """Whether a line of CompiledModel's log tells of a failure."""
    return line.startswith("ERROR")


def with_log(action: Callable[[], Any], is_reason: Callable[[str], bool] = bool) -> tuple[Any, str]:
    """The action's result, and what was printed on stderr meanwhile.

    Some runtimes give the reason for a failure only there. If the action raises RuntimeError, the lines for which
    `is_reason` holds become its message.
    """
    with tempfile.TemporaryFile() as log:
        usual_stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            result = action()
        except RuntimeError as error:
            result = error
        finally:
            os.dup2(usual_stderr, 2)
            os.close(usual_stderr)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if isinstance(result, RuntimeError):
        lines = [line.strip() for line in printed.splitlines()]
        reason = "; ".join(filter(is_reason, lines))
        raise RuntimeError(reason[:_REASON_CHARACTERS] or str(result))
    return result, printed
