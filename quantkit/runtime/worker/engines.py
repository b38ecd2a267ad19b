"""One interface over the runtimes' interpreters."""

from __future__ import annotations

import contextlib
import importlib
from io import BufferedReader
from typing import Any, Protocol

import numpy as np

from . import decoder
from .delegation import outside_delegate
from .gpu import GpuEngine
from .micro import MicroEngine
from .native import opens_by_path, read_model

RUNTIME_MODULES = {
    "litert": "ai_edge_litert.interpreter",
    "tflite-runtime": "tflite_runtime.interpreter",
    "tensorflow": "tensorflow.lite.python.interpreter",
    "micro": "tflite_micro",
    "gpu": "ai_edge_litert.compiled_model",
}


class Engine(Protocol):
    """One model, loaded on one runtime."""

    def run(self, entry: dict[str, Any], inputs: list[Any]) -> list[Any]:
        """Run one entry point on stored (not real) values, and return stored values."""

    def invoke_again(self) -> None:
        """Repeat the last call with no copying, for timing."""

    def reset(self) -> None:
        """Return to the initial state."""

    def describe(self) -> dict[str, Any]:
        """Facts about how the runtime laid the model out."""


def _by_signature(entry: dict[str, Any]) -> bool:
    """Only a signature reaches the other subgraphs, and finds a cache by its name."""
    return bool(entry["subgraph"] or entry["caches"])


class InterpreterEngine:
    """LiteRT and the runtimes that share its Interpreter class."""

    def __init__(self, program: dict[str, Any], module: Any) -> None:
        self._program = program
        self._module = module
        self._caches: dict[str, Any] = {}
        self._load()

    def _load(self) -> None:
        resolvers = self._module.OpResolverType
        resolver = resolvers.AUTO if self._program["xnnpack"] else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        path = self._program["path"]
        source = {"model_path": path} if opens_by_path(path) else {"model_content": read_model(path)}
        options = {"num_threads": self._program["threads"], "experimental_op_resolver_type": resolver}
        self._interpreter = self._module.Interpreter(**source, **options)
        self._inputs = [port["index"] for port in self._interpreter.get_input_details()]
        self._outputs = [port["index"] for port in self._interpreter.get_output_details()]
        self._shapes: list[tuple[int, ...]] | None = None
        self._runners: dict[str, Any] = {}
        self._last_call = self._interpreter.invoke

    def run(self, entry: dict[str, Any], inputs: list[Any]) -> list[Any]:
        if _by_signature(entry):
            return self._run_signature(entry, inputs)
        shapes = [value.shape for value in inputs]
        if shapes != self._shapes:
            self._allocate_for(shapes)
        for position, index in enumerate(self._inputs):
            self._interpreter.set_tensor(index, inputs[position])
        self._last_call = self._interpreter.invoke
        self._last_call()
        return [self._interpreter.get_tensor(index) for index in self._outputs]

    def run_on_files(self, readers: list[BufferedReader], shapes: list[tuple[int, ...]]) -> None:
        """Run the first subgraph with no copy between the files and the runtime."""
        if shapes != self._shapes:
            self._allocate_for(shapes)
        # The view gets no name, since the interpreter refuses to run while a debugger keeps one alive.
        for position, index in enumerate(self._inputs):
            readers[position].readinto(self._interpreter.tensor(index)())
        self._interpreter.invoke()

    def output(self, position: int) -> Any:
        """A view, which must be gone before the next call."""
        return self._interpreter.tensor(self._outputs[position])()

    def _allocate_for(self, shapes: list[tuple[int, ...]]) -> None:
        """Give the first subgraph's inputs these shapes."""
        for position, port in enumerate(self._interpreter.get_input_details()):
            if tuple(port["shape"]) != shapes[position]:
                self._interpreter.resize_tensor_input(port["index"], shapes[position])
        self._interpreter.allocate_tensors()
        self._shapes = shapes

    def _run_signature(self, entry: dict[str, Any], inputs: list[Any]) -> list[Any]:
        """Call through a signature runner, which resizes by itself but is slower than a direct call."""
        name = entry["signature"]
        if name not in self._runners:
            self._runners[name] = self._interpreter.get_signature_runner(name)
        runner = self._runners[name]
        named = {port["name"]: inputs[position] for position, port in enumerate(entry["inputs"])}
        for port in entry["caches"]:
            if port["name"] not in self._caches:
                self._caches[port["name"]] = np.full(port["shape"], port["zero_point"], port["dtype"])
            named[port["name"]] = self._caches[port["name"]]
        self._last_call = lambda: runner(**named)
        results = self._last_call()
        self._caches.update({port["name"]: results[port["name"]] for port in entry["caches"]})
        # A live runner makes the interpreter refuse direct calls to the first subgraph.
        if not all(map(_by_signature, self._program["entries"])):
            self._runners.clear()
            # Through `self` this would be a cycle, which keeps a dropped model in memory until the collector runs.
            interpreter = self._interpreter
            self._last_call = lambda: interpreter.get_signature_runner(name)(**named)
        return [results[port["name"]] for port in entry["outputs"]]

    def invoke_again(self) -> None:
        self._last_call()

    def reset(self) -> None:
        self._caches.clear()
        # reset_all_variables reaches neither resource variables nor the state in other subgraphs.
        if self._program["state"] == "variables" or self._program["hidden_state"]:
            self._load()
        elif self._program["state"] == "tensors" and self._shapes is not None:
            self._interpreter.reset_all_variables()

    def describe(self) -> dict[str, Any]:
        if self._shapes is None and not self._runners:
            self._interpreter.allocate_tensors()
        return {"outside_delegate": outside_delegate(self._interpreter)}

    def output_shapes(self, entry: dict[str, Any], inputs: list[Any]) -> list[tuple[int, ...]]:
        """The shapes that these inputs give. The model is run only if allocating it does not settle them."""
        self._load()  # Earlier calls leave shapes behind, and state that may choose another branch.
        if not _by_signature(entry):
            self._allocate_for([value.shape for value in inputs])
            # An output has no memory yet if its shape depends on values.
            with contextlib.suppress(ValueError):
                return [self._interpreter.get_tensor(index).shape for index in self._outputs]
        return [value.shape for value in self.run(entry, inputs)]

    def tensor_shapes(self, subgraphs: list[int]) -> list[list[tuple[int, list[int]]]]:
        """For each subgraph, the index and shape of each tensor: after the last call, or else as allocation gives."""
        if self._shapes is None and not self._runners:
            self._interpreter.allocate_tensors()
        tables = (self._interpreter.get_tensor_details(subgraph) for subgraph in subgraphs)
        return [[(row["index"], row["shape"].tolist()) for row in table] for table in tables]


def load(program: dict[str, Any], scratch: str | None) -> Engine:
    """Load a program on the runtime that it names. `scratch` is the command's folder for temporary files."""
    if decoder.suits(program):
        return decoder.DecoderEngine(program, scratch)
    runtime = program["runtime"]
    module = importlib.import_module(RUNTIME_MODULES[runtime])
    if runtime == "micro":
        return MicroEngine(program, module.runtime)
    if runtime == "gpu":
        return GpuEngine(program, module)
    return InterpreterEngine(program, module)
