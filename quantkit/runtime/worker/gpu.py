"""The engine for LiteRT's GPU accelerator, with the options that an application gets by default."""

from __future__ import annotations

import functools
import glob
import os
import re
from typing import Any

from .native import is_error, opens_by_path, read_buffer, read_model, with_log

# A line for each reason, and then one that counts the ops.
_REFUSALS = re.compile(
    r"not supported by GPU delegate:\s*(.*?)^[^\n]* (\d+) operations will run on the CPU", re.S | re.M
)


@functools.cache
def _environment(module: Any) -> Any:
    """One for the whole worker, since it holds the connection to the GPU."""
    folder = os.path.dirname(module.__file__)
    # Without its library, LiteRT would run the whole model on the CPU and report success.
    if not glob.glob(os.path.join(glob.escape(folder), "*Accelerator.*")):
        raise RuntimeError("this build of LiteRT has no GPU accelerator.")
    return module.Environment.create(options=module.EnvironmentOptions(runtime_path=folder))


class GpuEngine:
    """Runs on the GPU the ops that the accelerator takes, and the others on the CPU."""

    def __init__(self, program: dict[str, Any], module: Any) -> None:
        self._program = program
        self._module = module
        self._load()

    def _load(self) -> None:
        self._model, self._log = with_log(self._compile, is_error)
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
        by_place = dict(zip(self._places(entry, "inputs"), inputs))  # noqa: B905
        values = [by_place[place] for place in sorted(by_place)]
        input_buffers, output_buffers = self._buffers_for([list(value.shape) for value in values])
        for place, buffer in enumerate(input_buffers):
            buffer.write(values[place])
        with_log(self._start, is_error)
        return [read_buffer(output_buffers[place]) for place in self._places(entry, "outputs")]

    def _buffers_for(self, shapes: list[list[int]]) -> tuple[list[Any], list[Any]]:
        """The current signature's input and output buffers, made anew if the inputs' shapes have changed."""
        if self._signature not in self._buffers:
            self._create_buffers()
        input_buffers, _ = self._buffers[self._signature]
        if shapes != [buffer.get_tensor_details()["shape"] for buffer in input_buffers]:
            for place, shape in enumerate(shapes):
                self._model.resize_input_tensor(place, shape, self._signature, strict=False)
            self._create_buffers()
        return self._buffers[self._signature]

    def _create_buffers(self) -> None:
        inputs = self._model.create_input_buffers(self._signature)
        self._buffers[self._signature] = inputs, self._model.create_output_buffers(self._signature)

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
        read_buffer(output_buffers[0])

    def reset(self) -> None:
        if self._program["state"] != "none":
            self._load()

    def describe(self) -> dict[str, Any]:
        """How many ops the accelerator left on the CPU, and its reasons. It tells them only in its log."""
        refusals = _REFUSALS.findall(self._log)
        return {
            "ops_on_cpu": sum(int(count) for _, count in refusals),
            "reasons": sorted({line.strip() for lines, _ in refusals for line in lines.splitlines()}),
        }
