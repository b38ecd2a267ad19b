"""Layer-wise reconstruction, as in AdaQuant (Hubara et al., 2021), solved in closed form and followed by GPTQ.

    minimize |Xq W + b - Y|^2 + damping * |W - W0|^2

Y is the float layer's output and W0 its weights. Xq is what the quantized layers before it give, so each layer
absorbs part of their error. The new weights are then rounded by GPTQ, and the bias is corrected.
"""

from collections.abc import Iterator

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.fitting.driver import Fit, fit_model
from quantkit.observe.collect import Collected


def _propose(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    return fit_model(context, current, Fit.WEIGHTS)


REFIT = Algorithm("refit and compensated rounding", _propose)
