"""Hands out each tensor in whatever form a port reads, making a cast only where the two ends differ."""

from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Op, Quantization, Tensor
from quantkit.kernels.affine import Affine
from quantkit.ops.table import DIRECT_CASTS

_DEQUANTIZE_VERSIONS = {"uint8": 1, "int8": 2, "int16": 3}


def retype(tensor: Tensor, affine: Affine | None) -> Tensor:
    tensor.dtype, tensor.quantization = (affine.dtype, Quantization.of(affine)) if affine else (FLOAT, None)
    return tensor


class Forms:
    def __init__(self, runtime: str) -> None:
        self.ops: list[Op] = []
        self._runtime = runtime
        self._aliases: dict[Tensor, Tensor] = {}
        self._made: dict[Tensor, dict[Affine | None, Tensor]] = {}

    def alias(self, tensor: Tensor, same: Tensor) -> None:
        self._aliases[tensor] = same

    def as_written(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(tensor, tensor)

    def get(self, tensor: Tensor, wanted: Affine | None) -> Tensor:
        tensor = self.as_written(tensor)
        have = tensor.affine
        made = self._made.setdefault(tensor, {have: tensor})
        if wanted not in made:
            suffix = f"{wanted.dtype if wanted else FLOAT}_{len(made)}"
            made[wanted] = result = retype(tensor.derive(suffix, data=None), wanted)
            if tensor.data is not None and not have and wanted:
                result.data, result.name = wanted.quantize(tensor.data), tensor.name
            else:
                self._cast(self.get(tensor, self._stepping_stone(have, wanted)), result)
        return made[wanted]

    def _stepping_stone(self, have: Affine | None, wanted: Affine | None) -> Affine | None:
        """The form to cast from: the one at hand, unless no kernel goes straight from it."""
        if have is None or wanted is None:
            return have
        support = DIRECT_CASTS.get((have.dtype.removeprefix("u"), wanted.dtype))
        if support and self._runtime not in support.runtimes:
            return None
        if "uint8" in (have.dtype, wanted.dtype):
            signed = (have if have.dtype == "uint8" else wanted).as_type("int8")
            return have if signed == wanted else signed
        return have

    def _cast(self, source: Tensor, result: Tensor) -> None:
        op = new_op(f"{result.key}/cast", "DEQUANTIZE" if result.is_float else "QUANTIZE", [source], [result])
        op.version = _DEQUANTIZE_VERSIONS[source.dtype] if result.is_float else 2 if result.dtype == "int16" else 1
        self.ops.append(op)
