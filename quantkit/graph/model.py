"""The object graph. Ops hold tensors; only the importer and exporter know indices.

Names are for people: they repeat and may be empty. Keys are unique, survive copies and passes, and start with
an address in the source file, so statistics, plans and recipes refer to them. No code reads a meaning from a key.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from quantkit.graph.traversal import walk
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine

FLOAT = "float32"
UNSTAMPED = 0
"""The version of a new op, until ops/versions.py gives it the one that its final types and options need."""
Identity = tuple[str, str, str]
"""The type, name and key by which users know an op."""
# The parts that a bundle may keep beside a language model's decoder.
EMBEDDER, PER_LAYER_EMBEDDER, AUXILIARY = "embedder", "per_layer_embedder", "aux"


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one scale or with one for each place along the axis."""

    scales: Array
    zero_points: Array
    axis: int = 0
    details: Any = None
    """A blockwise or other extended table, as the schema gives it."""
    detail_tensors: dict[str, "Tensor"] = field(default_factory=dict)
    """The tensors that fields of that table refer to."""

    @classmethod
    def of(cls, affine: Affine) -> "Quantization":
        return cls(np.array([affine.scale], np.float32), np.array([affine.zero_point], np.int64))

    @classmethod
    def symmetric(cls, scales: Array, axis: int = 0) -> "Quantization":
        zero_points = np.zeros(scales.size, np.int64)
        return cls(scales.astype(np.float32).reshape(-1), zero_points, axis if scales.size > 1 else 0)

    def broadcast_shape(self, rank: int) -> list[int]:
        """The shape that lines its scales and zero points up with a tensor of this rank."""
        return [-1 if axis == self.axis else 1 for axis in range(rank)]


@dataclass(eq=False)
class Tensor:
    key: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...] | None = None
    data: Array | None = field(default=None, repr=False)
    """Never changed in place. Sparse, sub-byte and string constants hold their raw bytes."""
    quantization: Quantization | None = None
    is_variable: bool = False
    """Whether it is the state of a fused recurrent op, which that op updates in place."""
    other_fields: dict[str, Any] = field(default_factory=dict, repr=False)
    """Fields of the file that are only carried through, by the schema's names."""
    free_axes: frozenset[int] = frozenset()
    """The axes that were seen to change when the model's inputs were resized, whatever the file declares."""
    index: int | None = None
    """Its number in its subgraph of the source file, by which the runtime reports on it. A new tensor has none."""
    part_of: tuple[str, ...] = ()
    """The keys of tensors that hold all its values, and that it was made from or stands for. The nearest is first."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype == FLOAT

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The shape, with -1 for each axis that may change."""
        return self.shape_signature or self.shape

    @property
    def free_dimensions(self) -> tuple[int, ...]:
        """The same, with -1 for the free axes too."""
        return tuple(-1 if axis in self.free_axes else size for axis, size in enumerate(self.dimensions))

    @property
    def is_static(self) -> bool:
        return -1 not in (self.shape_signature or ())

    @property
    def affine(self) -> Affine | None:
        """Its parameters, if it is quantized with a single scale."""
        if self.quantization is None or len(self.quantization.scales) != 1 or "int" not in self.dtype:
            return None
        return Affine(self.dtype, float(self.quantization.scales[0]), int(self.quantization.zero_points[0]))

    @property
    def values(self) -> Array:
        assert self.data is not None, f"{self.name} is not a constant"
        return self.data

    def make_constant(self, values: Array) -> None:
        self.data = values
        self.shape = values.shape
        self.shape_signature = None
        self.free_axes = frozenset()

    def derive(self, suffix: str, **changes: Any) -> "Tensor":
        """A copy whose key and name end in the suffix."""
        identity: dict[str, Any] = {"key": f"{self.key}/{suffix}", "name": f"{self.name}/{suffix}"}
        return replace(replace(self, index=None, part_of=()), **identity | changes)


@dataclass(frozen=True, eq=False)
class Curve:
    """What an elementwise function was seen to compute."""

    ops: tuple["Op", ...]
    """As the source file spelled it, in running order. Their constants are vectors, and their shapes mean nothing."""
    inputs: Array
    results: Array
    """A row for each input, and a column for each channel."""
    channels: tuple[int, ...]
    """The shape that lines those columns up with a tensor. It is empty if there is one for all."""


@dataclass(eq=False)
class Op:
    key: str
    kind: str
    """The builtin's name, or CUSTOM."""
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    options_table: str = ""
    version: int = UNSTAMPED
    subgraphs: dict[str, "Subgraph"] = field(default_factory=dict, repr=False)
    """The subgraphs that it calls, by the option that names each."""
    intermediates: list[Tensor] = field(default_factory=list)
    custom_code: str = ""
    custom_options: bytes = field(default=b"", repr=False)
    other_fields: dict[str, Any] = field(default_factory=dict, repr=False)
    formerly: tuple[Identity, ...] = field(default=(), repr=False)
    """The identities of the source's ops that it stands for, by which users know it."""
    curve: Curve | None = field(default=None, repr=False)
    """Only for the FUNCTION of graph/functions.py."""

    @property
    def identities(self) -> tuple[Identity, ...]:
        """Each type, name and key that it answers to."""
        return ((self.type, self.name, self.key), *self.formerly)

    @property
    def type(self) -> str:
        """What users call it: the builtin's name, or the custom op's."""
        return self.custom_code or self.kind

    @property
    def name(self) -> str:
        """Ops have no names of their own in a flatbuffer; people know them by their first output."""
        return next((tensor.name for tensor in (*self.outputs, *self.operands[::-1]) if tensor.name), self.key)

    @property
    def operands(self) -> list[Tensor]:
        """Its inputs, less the optional ones that are absent."""
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def computed(self) -> list[Tensor]:
        """Its inputs that are no constants, each once."""
        return [tensor for tensor in dict.fromkeys(self.operands) if tensor.data is None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def activation(self) -> int:
        """The code of its fused activation, which is 0 for none."""
        return self.options.get("fusedActivationFunction", 0)

    def input(self, position: int) -> Tensor:
        tensor = self.inputs[position]
        assert tensor is not None, f"{self.kind} lacks input {position}"
        return tensor

    def optional(self, position: int | None) -> Tensor | None:
        """The input at that position, if it has one."""
        return self.inputs[position] if position is not None and position < len(self.inputs) else None

    def float_inputs(self) -> list[tuple[int, Tensor]]:
        return [(position, t) for position, t in enumerate(self.inputs) if t is not None and t.is_float]

    def float_outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor.is_float]


@dataclass(eq=False)
class Subgraph:
    key: str
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    ops: list[Op]
    other_fields: dict[str, Any] = field(default_factory=dict, repr=False)

    def tensors(self) -> list[Tensor]:
        """All that it refers to, in order of first use."""
        found = dict.fromkeys(self.inputs)
        for op in self.ops:
            found.update(dict.fromkeys((*op.operands, *op.outputs, *op.intermediates)))
        found.update(dict.fromkeys(self.outputs))
        for tensor in list(found):
            if tensor.quantization:
                found.update(dict.fromkeys(tensor.quantization.detail_tensors.values()))
        return list(found)

    def copy(self, rekey: Callable[[str], str] = str) -> "Subgraph":
        """A copy that shares constant data, and calls the same subgraphs."""
        twin = {tensor: replace(tensor, key=rekey(tensor.key)) for tensor in self.tensors()}
        ops = [
            replace(
                op,
                key=rekey(op.key),
                inputs=[tensor and twin[tensor] for tensor in op.inputs],
                outputs=[twin[tensor] for tensor in op.outputs],
                intermediates=[twin[tensor] for tensor in op.intermediates],
                options=dict(op.options),
                subgraphs=dict(op.subgraphs),
            )
            for op in self.ops
        ]
        inputs = [twin[tensor] for tensor in self.inputs]
        outputs = [twin[tensor] for tensor in self.outputs]
        return replace(self, key=rekey(self.key), inputs=inputs, outputs=outputs, ops=ops)

    def substitute(self, replacements: dict[Tensor, Tensor]) -> None:
        """Make every reader of each tensor read its replacement."""
        for op in self.ops:
            op.inputs = [tensor and replacements.get(tensor, tensor) for tensor in op.inputs]
        self.outputs = [replacements.get(tensor, tensor) for tensor in self.outputs]

    def prune(self, removable: Callable[[Op], bool]) -> None:
        """Drop the removable ops whose results nothing reads."""
        needed = set(self.outputs)
        kept = []
        for op in reversed(self.ops):
            if not removable(op) or not needed.isdisjoint(op.outputs):
                kept.append(op)
                needed.update(op.operands)
        self.ops = kept[::-1]


@dataclass(eq=False)
class Signature:
    name: str
    subgraph: Subgraph
    inputs: dict[str, int]
    """Positions among the subgraph's inputs, so replacing a tensor cannot leave a signature stale."""
    outputs: dict[str, int]
    part: str = ""
    """In a model that was joined from several files: the one that it belongs to, if not the first."""


class Buffer(NamedTuple):
    """Memory that a language model's runtime hands to every port that is meant for it, with no conversion."""

    name: str
    kind: Literal["cache", "state", "passed", "embeddings", "logits"]
    """A cache has a place for each token, and other state has not. What is passed comes from the auxiliary part."""


@dataclass(eq=False)
class Model:
    subgraphs: list[Subgraph]
    signatures: list[Signature] = field(default_factory=list)
    metadata: list[tuple[str, bytes]] = field(default_factory=list, repr=False)
    description: str = ""
    attachments: list[tuple[str, bytes]] = field(default_factory=list, repr=False)
    """The files in the zip after the flatbuffer."""
    removed: tuple[Identity, ...] = field(default=(), repr=False)
    """The source file's ops that a pass did away with. A recipe's rules may still name them."""
    links: Mapping[str, str] = field(default_factory=dict, repr=False)
    """From an output's name to the input that shares its buffer, and so takes it on a later call. No file says so."""
    buffers: Mapping[str, Buffer] = field(default_factory=dict, repr=False)
    """Only a language model has these. They are by the name of a port, in whichever signature."""
    decoders: frozenset[str] = frozenset()
    """Only an encoder-decoder has these: the names of its signatures that read tokens."""
    writes_names: bool = True
    """If not, only the inputs and outputs have their names in the file. Messages still know the others."""
    arena_offsets: Mapping[Tensor, int] = field(default_factory=dict, repr=False)
    """Where Micro is to put each activation. It holds only for this very graph, so a copy has none."""

    def ops(self) -> Iterator[Op]:
        return (op for subgraph in self.subgraphs for op in subgraph.ops)

    def note_removed(self, earlier: Iterable[Op]) -> None:
        """Record those of the ops that no op of the model answers to any more."""
        present = {identity for op in self.ops() for identity in op.identities}
        self.removed += tuple(identity for op in earlier for identity in op.identities if identity not in present)

    def entry_subgraphs(self) -> list[Subgraph]:
        """The subgraphs that an application calls."""
        return list(dict.fromkeys([self.subgraphs[0], *(signature.subgraph for signature in self.signatures)]))

    def buffer_ports(self) -> Iterator[tuple[Buffer, Tensor]]:
        """Each input and output that has one of the `buffers`."""
        for signature in self.signatures:
            subgraph = signature.subgraph
            for places, tensors in ((signature.inputs, subgraph.inputs), (signature.outputs, subgraph.outputs)):
                yield from ((self.buffers[name], tensors[at]) for name, at in places.items() if name in self.buffers)

    def copy(self) -> "Model":
        """A copy that shares only constant data."""
        twin = {subgraph: subgraph.copy() for subgraph in self.subgraphs}
        for subgraph in twin.values():
            for op in subgraph.ops:
                op.subgraphs = {option: twin[called] for option, called in op.subgraphs.items()}
        signatures = [replace(s, subgraph=twin[s.subgraph], outputs=dict(s.outputs)) for s in self.signatures]
        subgraphs = list(twin.values())
        return replace(self, subgraphs=subgraphs, signatures=signatures, metadata=list(self.metadata), arena_offsets={})


def reachable(roots: list[Subgraph], through: Callable[[Op], bool] = lambda _: True) -> list[Subgraph]:
    """The roots and all that they call, callers first."""

    def called(subgraph: Subgraph) -> list[Subgraph]:
        return [inner for op in subgraph.ops if through(op) for inner in op.subgraphs.values()]

    return list(walk(roots, called))


class Edges:
    """Who writes and who reads each tensor. It follows a change of the subgraphs only if it is told."""

    def __init__(self, *subgraphs: Subgraph) -> None:
        self.producer: dict[Tensor, Op] = {}
        self.consumers: dict[Tensor, list[Op]] = defaultdict(list)
        self.outputs = {tensor for subgraph in subgraphs for tensor in subgraph.outputs}
        for subgraph in subgraphs:
            for op in subgraph.ops:
                self.add(op)

    def add(self, op: Op) -> None:
        self.producer.update(dict.fromkeys(op.outputs, op))
        for tensor in dict.fromkeys(op.operands):
            self.consumers[tensor].append(op)

    def remove(self, op: Op) -> None:
        for tensor in op.outputs:
            self.producer.pop(tensor, None)
        for tensor in dict.fromkeys(op.operands):
            self.consumers[tensor].remove(op)

    def sources(self, tensor: Tensor) -> list[Tensor]:
        """What its writer reads, if it has a writer."""
        return self.producer[tensor].operands if tensor in self.producer else []

    def results(self, tensor: Tensor) -> list[Tensor]:
        """What its readers write."""
        return [output for op in self.consumers[tensor] for output in op.outputs]

    def only_consumer(self, tensor: Tensor) -> Op | None:
        """The one op that reads the tensor, if nothing else does and it is no output."""
        readers = self.consumers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None
