"""Hands out each tensor in whatever form a port reads, making a cast only where the two ends differ."""

from quantkit.graph.build import new_op
from quantkit.graph.model import FLOAT, Op, Quantization, Tensor
from quantkit.kernels.affine import Affine
from quantkit.ops.table import DIRECT_CASTS


def retype(tensor: Tensor, affine: Affine | None) -> Tensor:
    """Give the tensor these parameters in place. None means float."""
    tensor.dtype = affine.dtype if affine else FLOAT
    tensor.quantization = Quantization.of(affine) if affine else None
    return tensor


class Casts:
    """Collects the ops of one subgraph in order, and adds each cast just before its first reader."""

    def __init__(self, runtime: str) -> None:
        self.ops: list[Op] = []
        self._runtime = runtime
        self._aliases: dict[Tensor, Tensor] = {}
        self._made: dict[Tensor, dict[Affine | None, Tensor]] = {}

    def alias(self, tensor: Tensor, same: Tensor) -> None:
        """The op that wrote the tensor is gone, and its readers get the other one."""
        self._aliases[tensor] = same

    def as_written(self, tensor: Tensor) -> Tensor:
        return self._aliases.get(tensor, tensor)

    def get(self, tensor: Tensor, wanted: Affine | None) -> Tensor:
        """The tensor with these parameters, or as float for None. Each form is made once."""
        tensor = self.as_written(tensor)
        have = tensor.affine
        made = self._made.setdefault(tensor, {have: tensor})
        if wanted in made:
            return made[wanted]
        suffix = f"{wanted.dtype if wanted else FLOAT}_{len(made)}"
        result = retype(tensor.derive(suffix, data=None), wanted)
        made[wanted] = result
        if tensor.data is not None and not have and wanted:
            result.data = wanted.quantize(tensor.data)
            result.name = tensor.name
        else:
            source = self.get(tensor, self._cast_from(have, wanted))
            self.ops.append(new_op(f"{result.key}/cast", "QUANTIZE" if wanted else "DEQUANTIZE", [source], [result]))
        return result

    def _cast_from(self, have: Affine | None, wanted: Affine | None) -> Affine | None:
        """The form to cast from: the one at hand, unless no kernel goes straight from it."""
        if have is None or wanted is None:
            return have
        support = DIRECT_CASTS.get((have.dtype.removeprefix("u"), wanted.dtype))
        if support and self._runtime not in support.runtimes:
            return None
        if "uint8" in (have.dtype, wanted.dtype):  # It converts only to and from the int8 form of the same grid.
            signed = (have if have.dtype == "uint8" else wanted).as_type("int8")
            return have if signed == wanted else signed
        return have
