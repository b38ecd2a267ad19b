"""GPTQ on the float model's own activations (Frantar et al., 2022). `kernels/gptq.py` has the solver.

    minimize |X Q - X W|^2 over the rounded weights Q, where X is what the float layer reads

The refit includes GPTQ, on what the quantized layer reads. This step is for the weights where that is unsure to
help, since no order of the layers settles their inputs: those in loops and stateful models, and those that several
layers share.
"""

from collections.abc import Iterator

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.fitting.driver import Fit, fit_model
from quantkit.calibration.collect import Collected


def _propose(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    return fit_model(context, current, Fit.ROUNDING)


GPTQ = Algorithm("compensated rounding", _propose)
