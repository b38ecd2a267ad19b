"""The engine for LiteRT's GPU accelerator, with the options that an application gets by default."""

from __future__ import annotations

import functools
import glob
import math
import os
from typing import Any

from .native import opens_by_path, read_model, with_log


@functools.cache
def _environment(module: Any) -> Any:
    """One for the whole worker, since it holds the connection to the GPU."""
    folder = os.path.dirname(module.__file__)
    # Without its library, LiteRT would run the whole model on the CPU and report success.
    if not glob.glob(os.path.join(glob.escape(folder), "*Accelerator.*")):
        raise RuntimeError("this build of LiteRT has no GPU accelerator.")
    return module.Environment.create(options=module.EnvironmentOptions(runtime_path=folder))


def _is_error(line: str) -> bool:
    return line.startswith("ERROR")


class GpuEngine:
    """Runs on the GPU the ops that the accelerator takes, and the others on the CPU."""

    def __init__(self, program: dict[str, Any], module: Any) -> None:
        self._program = program
        self._module = module
        self._load()

    def _load(self) -> None:
        self._model, self._log = with_log(self._compile, _is_error)
        self._buffers: dict[int, tuple[list[Any], list[Any]]] = {}

    def _compile(self) -> Any:
        environment = _environment(self._module)
        accelerators = self._module.HardwareAccelerator.GPU | self._module.HardwareAccelerator.CPU
        path = self._program["path"]
        if opens_by_path(path):
            return self._module.CompiledModel.from_file(path, accelerators, environment)
        self._content = read_model(path)
        return self._module.CompiledModel.from_buffer(self._content, accelerators, environment)

    def run(self, entry: dict[str, Any], inputs: list[Any]) -> list[Any]:
        if entry["caches"]:
            raise ValueError("it cannot keep a decoder's caches between calls.")
        self._signature = self._model.get_signature_index(entry["signature"]) if entry["signature"] else 0
        if self._signature not in self._buffers:
            self._buffers[self._signature] = (
                self._model.create_input_buffers(self._signature),
                self._model.create_output_buffers(self._signature),
            )
        input_buffers, output_buffers = self._buffers[self._signature]
        for position, place in enumerate(self._places(entry, "inputs")):
            port = entry["inputs"][position]
            if inputs[position].shape != tuple(port["shape"]):
                raise ValueError(f"it cannot resize {port['name']}. Give samples of shape {list(port['shape'])}.")
            input_buffers[place].write(inputs[position])
        with_log(self._start, _is_error)
        return [_read(output_buffers[place]) for place in self._places(entry, "outputs")]

    def _places(self, entry: dict[str, Any], side: str) -> list[int]:
        """Where the entry's inputs or outputs are among the buffers, which follow the signature's order."""
        if not entry["signature"]:
            return list(range(len(entry[side])))
        names = self._model.get_signature_by_index(self._signature)[side]
        return [names.index(port["name"]) for port in entry[side]]

    def _start(self) -> None:
        self._model.run_by_index(self._signature, *self._buffers[self._signature])

    def invoke_again(self) -> None:
        self._start()
        # The call returns as soon as the work is queued. Reading an output waits for it.
        _, output_buffers = self._buffers[self._signature]
        _read(output_buffers[0])

    def reset(self) -> None:
        if self._program["state"] != "none":
            self._load()

    def describe(self) -> dict[str, Any]:
        """The accelerator tells which ops it refuses only in its log."""
        return {"log": self._log}


def _read(buffer: Any) -> Any:
    details = buffer.get_tensor_details()
    return buffer.read(math.prod(details["shape"]), details["dtype"]).reshape(details["shape"])
