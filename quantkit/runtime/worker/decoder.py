"""The engine for decoders: LiteRT's CompiledModel on the CPU, which is how LiteRT-LM runs them.

The Interpreter would copy every cache in and out for each token, and hold a packed copy of the weights for each
signature. Here the caches stay in the runtime's buffers, and XNNPACK packs the weights once, into a mapped file.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any

import numpy as np

from .native import is_error, opens_by_path, read_buffer, with_log

# The types that CompiledModel's buffers take.
_BUFFER_TYPES = {"float32", "float16", "int64", "int32", "int8", "uint8", "bool"}
# XNNPACK aborts if the disk fills, so this many times the model's size must be free. Weights may grow when they are
# packed, and other workers may be writing theirs.
_MIN_FREE_SPACE_RATIO = 8


def suits(program: dict[str, Any]) -> bool:
    """Whether this engine should run the program. Another environment's LiteRT may be too old for it."""
    entries = program["entries"]
    ports = [port for entry in entries for side in ("inputs", "outputs", "caches") for port in entry[side]]
    return (
        any(entry["logits"] is not None for entry in entries)
        # LiteRT-LM runs no encoder-decoder, whose application passes the buffers itself.
        and not any(entry["takes"] for entry in entries)
        and (program["runtime"], program["python"], program["state"]) == ("litert", "", "none")
        and program["xnnpack"]
        and opens_by_path(program["path"])
        and all(port["dtype"] in _BUFFER_TYPES for port in ports)
        # CompiledModel does not resize a signature by itself.
        and all(-1 not in port["shape_signature"] for port in ports)
    )


def _packed_path(folder: str, model: str) -> str:
    """Where XNNPACK is to write the packed weights. With an empty path it keeps them in memory."""
    has_room = shutil.disk_usage(folder).free > _MIN_FREE_SPACE_RATIO * os.path.getsize(model)
    return os.path.join(folder, "packed") if has_room and opens_by_path(folder) else ""


class _Signature:
    """The buffers that one signature reads and writes, by name."""

    def __init__(self, model: Any, entry: dict[str, Any]) -> None:
        self._model = model
        self.name = name = entry["signature"]
        self.sources = {port["name"]: model.create_input_buffer_by_name(name, port["name"]) for port in entry["inputs"]}
        self.results = {
            port["name"]: model.create_output_buffer_by_name(name, port["name"]) for port in entry["outputs"]
        }
        self._inputs = {port: details["index"] for port, details in model.get_input_tensor_details(name).items()}
        self._outputs = {port: details["index"] for port, details in model.get_output_tensor_details(name).items()}

    def run(self) -> None:
        """A tensor that serves several ports must get one buffer. Given two, the runtime silently ignores the first."""
        by_tensor = {tensor: self.sources[port] for port, tensor in self._inputs.items()}
        written = {port: by_tensor.setdefault(tensor, self.results[port]) for port, tensor in self._outputs.items()}
        self._model.run_by_name(self.name, self.sources, written)
        for port, buffer in written.items():
            if buffer is not self.results[port]:
                self.results[port].write(read_buffer(buffer))


class DecoderEngine:
    """One decoder, or one window of it, with its caches."""

    def __init__(self, program: dict[str, Any], scratch: str | None) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.cpu_options import CpuOptions
        from ai_edge_litert.options import Options

        self._folder = tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
        packed = _packed_path(self._folder.name, program["path"])
        options = Options(cpu_options=CpuOptions(num_threads=program["threads"], xnnpack_weight_cache_path=packed))
        self._model, _ = with_log(lambda: CompiledModel.from_file(program["path"], options=options), is_error)
        self._signatures: dict[str, _Signature] = {}
        # A call reads each cache from one buffer and writes it to the other. All the signatures share them.
        self._caches: dict[str, tuple[Any, Any]] = {}
        self._written: set[str] = set()

    def run(self, entry: dict[str, Any], inputs: list[Any]) -> list[Any]:
        if entry["signature"] not in self._signatures:
            self._signatures[entry["signature"]] = _Signature(self._model, entry)
        self._called = signature = self._signatures[entry["signature"]]
        for position, port in enumerate(entry["inputs"]):
            signature.sources[port["name"]].write(inputs[position])
        for port in entry["caches"]:
            source, result = self._cache(signature.name, port)
            signature.sources[port["name"]] = source
            signature.results[port["name"]] = result
            self._caches[port["name"]] = result, source
        with_log(signature.run, is_error)
        return [read_buffer(signature.results[port["name"]]) for port in entry["outputs"]]

    def _cache(self, signature: str, port: dict[str, Any]) -> tuple[Any, Any]:
        """The buffer that holds the cache now, and the one to write it to."""
        name = port["name"]
        if name not in self._caches:
            source = self._model.create_input_buffer_by_name(signature, name)
            self._caches[name] = source, self._model.create_output_buffer_by_name(signature, name)
        if name not in self._written:
            self._caches[name][0].write(np.full(port["shape"], port["zero_point"], port["dtype"]))
            self._written.add(name)
        return self._caches[name]

    def invoke_again(self) -> None:
        self._called.run()

    def reset(self) -> None:
        self._written.clear()

    def describe(self) -> dict[str, Any]:
        """CompiledModel does not tell which ops XNNPACK took."""
        return {}
