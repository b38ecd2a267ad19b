"""Making new tensors and ops."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import FLOAT, Op, Subgraph, Tensor

_TABLES = {name.lower().removesuffix("options"): name for name in codes.OPTION_TABLES.values()}
_IRREGULAR_TABLES = {
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "ReducerOptions"),
    "L2_NORMALIZATION": "L2NormOptions",
}


def options_table(kind: str) -> str:
    """The name of the schema's table of options for this kind of op. It is empty for most ops that take none."""
    return _IRREGULAR_TABLES.get(kind) or _TABLES.get(kind.replace("_", "").lower(), "")


def new_op(key: str, kind: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **options: Any) -> Op:
    """Options take the schema's field names; those that name a subgraph take the subgraph."""
    subgraphs = {name: value for name, value in options.items() if isinstance(value, Subgraph)}
    plain = {name: value for name, value in options.items() if name not in subgraphs}
    return Op(key, kind, list(inputs), list(outputs), plain, options_table(kind), subgraphs=subgraphs)


class Builder:
    """Appends ops to a list, making up keys under a prefix. Numbers and arrays become constants."""

    def __init__(self, prefix: str, ops: list[Op] | None = None, taken: Container[str] = ()) -> None:
        self._prefix = prefix
        self._taken = taken
        self._numbers = (number for number in itertools.count() if f"{prefix}/{number}" not in taken)
        self.ops = [] if ops is None else ops

    def _key(self) -> str:
        return f"{self._prefix}/{next(self._numbers)}"

    def key_after(self, origin: Tensor | Op, suffix: str) -> str:
        """A free key that follows from another. Saved statistics then fit it, whatever else was rewritten."""
        key = f"{origin.key}/{suffix}"
        while key in self._taken:
            key += "+"
        return key

    def tensor(self, shape: Sequence[int] = (), dtype: str = FLOAT) -> Tensor:
        key = self._key()
        return Tensor(key, key, dtype, tuple(shape))

    def like(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A new tensor that is named after another, and has its type and scale. A shape that is given is fixed."""
        number = next(self._numbers)
        fresh = Tensor(f"{self._prefix}/{number}", f"{tensor.name}/{number}", tensor.dtype, tensor.shape)
        fresh.quantization = tensor.quantization
        if shape is not None:
            return replace(fresh, shape=tuple(shape))
        return replace(fresh, shape_signature=tensor.shape_signature, free_axes=tensor.free_axes)

    def constant(self, value: Any) -> Tensor:
        """Python's numbers become float32, int32 or bool. numpy's keep their type."""
        data = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            data = data.astype({"f": FLOAT, "i": "int32", "b": "bool"}[data.dtype.kind])
        tensor = self.tensor(data.shape, data.dtype.name)
        tensor.data = data
        return tensor

    def op(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Tensor], **options: Any) -> Op:
        """Add an op whose outputs already exist."""
        operands = [item if item is None or isinstance(item, Tensor) else self.constant(item) for item in inputs]
        self.ops.append(new_op(self._key(), kind, operands, outputs, **options))
        return self.ops[-1]

    def __call__(
        self, kind: str, *inputs: Any, shape: Sequence[int] = (), dtype: str = FLOAT, **options: Any
    ) -> Tensor:
        """Add an op with one output. LiteRT infers its shape; other runtimes need it given."""
        return self.op(kind, inputs, [self.tensor(shape, dtype)], **options).output

    def shape_of(self, tensor: Tensor) -> Tensor:
        return self("SHAPE", tensor, shape=[len(tensor.shape)], dtype="int32", outType=codes.TYPE_CODES["int32"])

    def slice(self, source: Tensor, result: Tensor, axis: int | None = None, start: int = 0, step: int = 1) -> Op:
        """Add an op that takes the result's length along one axis, if any, and all of the others at whatever size.

        It is a STRIDED_SLICE, since LiteRT's SLICE refuses any other output shape than the one that the file stores.
        """
        axes = range(len(source.shape))
        begin = [start if place == axis else 0 for place in axes]
        steps = [step if place == axis else 1 for place in axes]
        end = [begin[place] + steps[place] * (result.shape[place] - 1) + 1 for place in axes]
        whole = sum(1 << place for place in axes if place != axis)
        return self.op("STRIDED_SLICE", [source, begin, end, steps], [result], endMask=whole)

    def subgraph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Subgraph:
        """The ops so far, as a subgraph."""
        return Subgraph(self._key(), self._prefix, list(inputs), list(outputs), self.ops)
