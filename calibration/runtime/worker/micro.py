"""The engine for TFLite Micro."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

_ARENA_SIZES = (1 << 22, 1 << 26, 1 << 30)
_OUT_OF_ARENA = re.compile(r"Failed to (allocate|resize)|too small", re.IGNORECASE)


def _with_log(action: Callable[[], Any]) -> tuple[Any, str]:
    """The result and what was printed meanwhile. Micro gives the reason for a failure only on stderr."""
    with tempfile.TemporaryFile() as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            result = action()
        except RuntimeError as error:
            result = error
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        log.seek(0)
        said = log.read().decode(errors="replace")
    if isinstance(result, RuntimeError):
        raise RuntimeError("; ".join(line.strip() for line in said.splitlines() if line.strip())[:400] or str(result))
    return result, said


class MicroEngine:
    def __init__(self, program: dict[str, Any], module: Any) -> None:
        self._program, self._module = program, module
        with open(program["path"], "rb") as file:
            self._content = file.read()
        for self._arena in _ARENA_SIZES:
            try:
                self._interpreter, _ = _with_log(self._new_interpreter)
                return
            except RuntimeError as error:
                if self._arena == _ARENA_SIZES[-1] or not _OUT_OF_ARENA.search(str(error)):
                    raise

    def _new_interpreter(self) -> Any:
        return self._module.Interpreter.from_bytes(self._content, arena_size=self._arena)

    def run(self, entry: dict[str, Any], inputs: list[Any]) -> list[Any]:
        if entry["subgraph"]:
            raise ValueError(f"it runs only a model's first signature, not {entry['signature']}.")
        for position, port in enumerate(entry["inputs"]):
            if inputs[position].shape != tuple(port["shape"]):
                raise ValueError(f"it cannot resize {port['name']}. Give samples of shape {list(port['shape'])}.")
            self._interpreter.set_input(np.require(inputs[position], requirements="C"), position)
        try:
            self.invoke_again()
        except RuntimeError:
            _with_log(self.invoke_again)
            raise
        return [np.array(self._interpreter.get_output(position)) for position in range(len(entry["outputs"]))]

    def invoke_again(self) -> None:
        if self._interpreter.invoke():
            raise RuntimeError("a kernel reported an error.")

    def reset(self) -> None:
        # Its own reset zeroes resource variables, and does not run their initializer again.
        if self._program["state"] == "variables":
            self._interpreter = self._new_interpreter()
        elif self._program["state"] == "tensors":
            self._interpreter.reset()

    def describe(self) -> dict[str, Any]:
        _, said = _with_log(self._interpreter.print_allocations)
        total = re.search(r"Arena allocation total (\d+) bytes", said)
        return {"arena_bytes": int(total[1]) if total else None}
