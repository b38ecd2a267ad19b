"""Whether a quantized model's weights are those of a float model, as opposed to a rotation of them."""

import numpy as np

from quantkit.graph.constants import real_values
from quantkit.graph.model import Edges, Model, Tensor
from quantkit.ops.layers import layer_of

# Even 2 bits or an equalization leave a cosine well above this, and a rotation leaves one near zero.
_MIN_COSINE = 0.4
# A few layers may be wrong, which is what a diagnosis is for.
_MIN_SHARE = 0.75


def has_weights_of(quantized: Model, model: Model) -> bool:
    """Dense layers are paired by name and shape. If none can be, nothing speaks against it."""
    ours, theirs = _dense_weights(model), _dense_weights(quantized)
    alike = [_cosine(ours[name], theirs[name]) > _MIN_COSINE for name in ours if name in theirs]
    return sum(alike) >= _MIN_SHARE * len(alike)


def _dense_weights(model: Model) -> dict[tuple[str, tuple[int, ...]], Tensor]:
    edges = Edges(*model.subgraphs)
    layers = filter(None, (layer_of(op, edges) for op in model.ops() if op.kind == "FULLY_CONNECTED"))
    return {(layer.op.name, layer.weights.shape): layer.weights for layer in layers}


def _cosine(first: Tensor, second: Tensor) -> float:
    one, other = real_values(first), real_values(second)
    lengths = float(np.linalg.norm(one) * np.linalg.norm(other))
    return float(np.vdot(one, other)) / lengths if lengths else 1.0
