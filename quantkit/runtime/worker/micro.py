"""The engine for TFLite Micro."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np

from .native import read_model, with_log

# Micro must be given its arena before it says how much it needs. These are tried in turn, to spare memory.
_ARENA_SIZES = (1 << 22, 1 << 26, 1 << 30)
_ALIGNMENT = 16
_OUT_OF_ARENA = re.compile(r"Failed to (allocate|resize)|too small", re.IGNORECASE)


class MicroEngine:
    """Runs a model's first signature, at its stored shapes, on Micro's reference kernels."""

    def __init__(self, program: dict[str, Any], module: Any) -> None:
        self._program = program
        self._module = module
        self._content = read_model(program["path"])
        for self._arena in _ARENA_SIZES:
            try:
                self._interpreter, _ = with_log(self._new_interpreter)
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
        self._inputs = [np.require(value, requirements="C") for value in inputs]
        try:
            self.invoke_again()
        except RuntimeError:
            with_log(self.invoke_again)  # Capturing the log is slow, so only a failed call is repeated for its reason.
            raise
        return [np.array(self._interpreter.get_output(position)) for position in range(len(entry["outputs"]))]

    def invoke_again(self) -> None:
        # Micro reuses an input's memory for later tensors, so each call needs its inputs set anew.
        for position, value in enumerate(self._inputs):
            self._interpreter.set_input(value, position)
        if self._interpreter.invoke():
            raise RuntimeError("a kernel reported an error.")

    def reset(self) -> None:
        # Its own reset zeroes resource variables, and does not run their initializer again.
        if self._program["state"] == "variables":
            self._interpreter = self._new_interpreter()
        elif self._program["state"] == "tensors":
            self._interpreter.reset()

    def describe(self) -> dict[str, Any]:
        _, printed = with_log(self._interpreter.print_allocations)
        total = re.search(r"Arena allocation total (\d+) bytes", printed)
        return {"arena_bytes": self._least_arena(int(total[1])) if total else None}

    def _least_arena(self, in_use: int) -> int:
        """The smallest arena that the model loads in.

        That can be far more than is in use afterwards, since loading also needs room for temporary records.
        """
        enough = in_use + -in_use % _ALIGNMENT
        too_small = enough - _ALIGNMENT
        while enough < self._arena and not self._loads_in(enough):
            too_small = enough
            enough = min(2 * enough, self._arena)
        while enough - too_small > _ALIGNMENT:
            middle = (too_small + enough) // (2 * _ALIGNMENT) * _ALIGNMENT
            if self._loads_in(middle):
                enough = middle
            else:
                too_small = middle
        return enough

    def _loads_in(self, arena_size: int) -> bool:
        """Tried in a child process, because some kernels crash when the arena runs out."""
        child = os.fork()
        if not child:
            try:
                with_log(lambda: self._module.Interpreter.from_bytes(self._content, arena_size=arena_size))
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0
