"""Layer-wise reconstruction, as in AdaQuant (Hubara et al., 2021), solved in closed form and followed by GPTQ.

    minimize |Xq W + b - Y|^2 + damping * |W - W0|^2

Y is the float layer's output and W0 its weights. Xq is what the quantized layers before it give, so each layer
absorbs part of their error. The new weights are then rounded by GPTQ, giving Q, and the bias is corrected
(Nagel et al., 2019, "Data-Free Quantization Through Weight Equalization and Bias Correction"):

    b += mean(Y - (Xq Q + b)), for each output channel, over the rows where no activation hides the error

Where the whole refit loses, that last step is tried alone.
"""

from functools import partial

from quantkit.algorithms.algorithm import Algorithm, Context
from quantkit.algorithms.fitting.driver import Fitting, fit_model
from quantkit.algorithms.fitting.shared import Weight
from quantkit.algorithms.fitting.solve import correct_biases, fit_weights
from quantkit.algorithms.fitting.turns import RowsByUser, quantized_rows


def _solve(fitting: Fitting, weight: Weight, rows: RowsByUser) -> None:
    fit_weights(fitting, weight, rows)
    correct_biases(fitting, weight, rows)


def _is_feed_forward(context: Context) -> bool:
    """With state or a loop, a layer's fit changes its own inputs, and loses about as often as it gains."""
    return not context.evaluator.reference.is_stateful and all(op.kind != "WHILE" for op in context.model.ops())


REFIT = Algorithm(
    "refit and compensated rounding", partial(fit_model, quantized_rows, _solve), trusted=_is_feed_forward, work=4
)
BIAS_CORRECTION = Algorithm("bias correction", partial(fit_model, quantized_rows, correct_biases), part_of=REFIT)
