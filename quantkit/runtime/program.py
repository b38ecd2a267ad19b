"""What a worker is sent: a model file with the ways to call it, and samples, which are such calls."""

import secrets
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.runtime.annotations import Photo

_FEEDABLE = {
    *("bool", "string", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}
LINKED = np.zeros(0, np.float32)
"""Stands in a call for an input that the worker fills from an earlier call, or else with zeros."""


@dataclass(frozen=True)
class Port:
    """An input or output."""

    name: str
    """The signature's name for it, else the tensor's."""
    dtype: str
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    """The shape, with -1 for each axis that may change."""
    scale: float = 0.0
    zero_point: int = 0
    tensor_name: str = ""

    @property
    def intended_shape(self) -> list[int | None]:
        """The sizes that the model was made for, or None where any will do. A converter stores 1 for such an axis."""
        axes = zip(self.shape, self.shape_signature, strict=True)
        return [None if declared == -1 and size <= 1 else size for size, declared in axes]

    def check_feedable(self) -> None:
        if self.dtype not in _FEEDABLE:
            raise QuantkitError(f"The input {self.name} is {self.dtype}, which cannot be fed. Export it as float32.")


Reduction = Literal["max", "min", "mean", "histogram", "values"]
"""What becomes of a probe's values over all its runs. With "values" they are handed back, sample by sample."""


@dataclass(frozen=True)
class ProbeOutput:
    """An extra output of an instrumented model. It joins some probes, and has a row for each time that they ran."""

    reduction: Reduction
    probes: tuple[int, ...]
    """Their numbers."""
    widths: tuple[int, ...]
    """How many columns belong to each."""


@dataclass(frozen=True)
class Entry:
    """A way to call a model: a signature, or the first subgraph of a file that has none."""

    signature: str | None
    subgraph: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    gives: tuple[tuple[int, str], ...] = ()
    """The position of each output that a later call takes, with the name of the buffer in which it waits."""
    takes: tuple[tuple[int, str], ...] = ()
    """The same for each input that takes such a buffer. A sample may then hold `LINKED` in its place."""
    withheld: tuple[int, ...] = ()
    """The outputs that nobody judges. They come back empty, since they are large."""
    reports: tuple[ProbeOutput, ...] = ()
    """What the last outputs hold, in an instrumented model."""
    input_sources: tuple[int, ...] = ()
    """Which of a call's arrays each input takes, if not the one at its own position."""
    caches: tuple[Port, ...] = ()
    """Further inputs that start as zeros and then take the output of the same name, as a decoder's caches do.

    They never leave the worker, so they are not among `inputs` and `outputs`.
    """
    logits: int | None = None
    """The output that scores the next token, if this is a decoder's. It is judged by KL divergence."""

    def with_caches(self, names: Collection[str]) -> "Entry":
        """The same signature, with the inputs and outputs of these names left to the worker."""
        caches = tuple(port for port in self.inputs if port.name in names)
        inputs = tuple(port for port in self.inputs if port.name not in names)
        outputs = tuple(port for port in self.outputs if port.name not in names)
        return replace(self, inputs=inputs, outputs=outputs, caches=(*self.caches, *caches))

    @property
    def feedback(self) -> tuple[tuple[int, int], ...]:
        """The output and input positions of its state: each call's output becomes the next call's input."""
        return tuple((source, target) for source, given in self.gives for target, taken in self.takes if given == taken)

    @property
    def from_others(self) -> dict[int, str]:
        """By position, the buffers that it takes and only other signatures give."""
        state = {target for _, target in self.feedback}
        return {target: buffer for target, buffer in self.takes if target not in state}

    @property
    def answers(self) -> list[int]:
        """The positions of the outputs that the application reads. What is fed back is state, not an answer."""
        state = {source for source, _ in self.feedback}
        return [position for position in range(len(self.outputs)) if position not in state]


@dataclass(frozen=True)
class Program:
    path: str
    entries: tuple[Entry, ...]
    title: str = "the model"
    """What error messages call it."""
    state: Literal["none", "tensors", "variables"] = "none"
    """What survives a call: nothing, the state tensors of fused recurrent ops, or resource variables."""
    xnnpack: bool = True
    threads: int = 1
    """Of LiteRT's interpreter. Workers fill the cores by themselves, and latencies are for one thread."""
    hidden_state: bool = False
    """Whether some state tensors lie outside the first subgraph, where no reset reaches them."""
    runtime: str = "litert"
    python: str = ""
    """The Python whose environment has that runtime, if not our own."""
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    """Identifies the file's content to workers, which keep the last models loaded."""
    metadata: bytes = field(default=b"", repr=False)
    """The file's TFLITE_METADATA flatbuffer, which may say how to prepare samples."""
    attachments: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    """The names and contents of the files appended to it, such as class names."""
    stand_in: str = ""
    """If only TFLite Micro runs the file: a close copy for the other runtimes."""
    is_cut: bool = False
    """Whether it ends earlier than the model that its metadata describes."""
    values: int = 0
    """How many values its ops read and write, as a rough measure of a call's work. 0 if that is unknown."""

    @property
    def is_stateful(self) -> bool:
        """Whether a call depends on the ones before it."""
        return self.state != "none" or any(entry.feedback or entry.caches for entry in self.entries)

    @property
    def loaded_path(self) -> str:
        """The file that its runtime loads."""
        return self.stand_in if self.stand_in and self.runtime != "micro" else self.path

    @cached_property
    def message(self) -> dict[str, Any]:
        return asdict(replace(self, path=self.loaded_path, metadata=b"", attachments=()))


class Call(NamedTuple):
    """One run of the model."""

    entry: int
    """The entry point that is called, by its position in `Program.entries`."""
    inputs: tuple[Array, ...]
    """One array for each of that entry point's inputs, in the model's order."""


@dataclass(frozen=True)
class Sample:
    """A series of calls, which share the model's state.

    A photo is one call. A stream, a model whose state is fed back, and a prefill followed by decoding are several.
    """

    calls: tuple[Call, ...]
    label: Array | None = None
    """Flat: the class of each row of the last call's batch, or the values that an output should have.

    NaN stands for a part that is missing. If all of it is, the label is None.
    """
    name: str = ""
    """Where it came from, for messages and reports."""
    in_stream: bool = False
    """Whether the state carries from sample to sample."""
    continues: bool = False
    """Whether it starts from the state that the previous sample left."""
    observed: bool = True
    """False if calibration is to run it only for the state that it leaves."""
    photos: tuple[Photo, ...] = ()
    """One for each row of the last call's batch, if the sample was read from photo files."""
    missing_labels: tuple[bool, ...] = ()
    """For each row of that batch, whether it lacks its part of `label`."""
    transcript: str | None = None
    """The label, if that is the text that the model should write."""
    written: tuple[int, ...] = ()
    """For an encoder-decoder: the prompt and what the float model wrote after it. The calls read all but the last."""

    @property
    def entry(self) -> int:
        """The entry point of the last call, whose outputs the label is for."""
        return self.calls[-1].entry

    @property
    def entries(self) -> frozenset[int]:
        """Every entry point that it calls."""
        return frozenset(call.entry for call in self.calls)

    @property
    def labelled(self) -> bool:
        """Whether it has a label of any kind: a class, values, text, boxes or a mask."""
        return self.label is not None or self.transcript is not None or any(photo.labelled for photo in self.photos)

    @property
    def has_objects(self) -> bool:
        """Whether labels of objects cover any of its photos."""
        return any(photo.objects for photo in self.photos)

    def arrays(self) -> Iterator[Array]:
        """Every input of every call."""
        return (value for call in self.calls for value in call.inputs)

    @property
    def nbytes(self) -> int:
        """The size of all its inputs."""
        return sum(value.nbytes for value in self.arrays())

    @property
    def message(self) -> dict[str, Any]:
        """What a worker is sent. Labels stay in the main process."""
        calls = [tuple(call) for call in self.calls]
        rows = len(self.written) - 1 if self.written else None
        return {"calls": calls, "continues": self.continues, "observed": self.observed, "rows": rows}
