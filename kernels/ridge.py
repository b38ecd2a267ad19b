"""Ridge regression (Hoerl and Kennard, 1970), with the shapes of `gptq.py`.

The change D of the weights that best predicts a residual R from rows of inputs X solves (X' X + damping) D = X' R.
"""

import numpy as np

from quantkit.kernels import Array


def best_length(change: Array, inputs: Array, residual: Array, slopes: Array) -> np.float32:
    """The share of a change of weights, from 0 to 1, that best predicts the residual.

    The rows must be ones that the change was not solved on. `slopes` says how much of it reaches each output.
    """
    effect = inputs @ change
    along = float((effect * residual).sum())
    size = float((np.square(effect) * slopes).sum())
    return np.float32(min(along / size, 1.0) if along > 0 and size > 0 else 0.0)
