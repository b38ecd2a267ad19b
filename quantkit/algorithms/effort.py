"""How much work each effort does. These are counts, never times, so the result is the same on any machine."""

from dataclasses import dataclass

from quantkit.graph.model import Model
from quantkit.ops.layers import Layer


@dataclass(frozen=True)
class Effort:
    activations: float
    """The activation values that one pass may compute, which sets how many samples it takes."""
    rows: int
    """The most rows that a layer is fitted to."""
    row_values: float
    """The most input values in those rows."""
    products: float
    """The most multiplications for a layer's Gram matrix."""
    ridges: tuple[float, ...]
    """Further dampings to try in a refit."""
    finishes_rivals: bool
    """Whether the model is fitted with each kind of equalization and with none, before one is chosen."""

    def sample_count(self, model: Model) -> int:
        per_sample = sum(tensor.size for op in model.ops() for tensor in op.outputs)
        return max(int(self.activations / max(per_sample, 1)), 48)

    def row_count(self, layer: Layer, groups: int) -> int:
        affordable = min(self.row_values / max(groups * layer.width, layer.channels), self.products / layer.width**2)
        return int(max(min(self.rows, affordable), 256))


EFFORTS = {
    "balanced": Effort(5e8, 8192, 4e6, 2e10, (), finishes_rivals=False),
    "best": Effort(1.5e9, 32768, 1e7, 1e11, (0.01, 1, 10), finishes_rivals=True),
}
