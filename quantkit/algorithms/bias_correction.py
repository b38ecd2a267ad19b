"""Empirical bias correction (Nagel et al., 2019, "Data-Free Quantization Through Weight Equalization and Bias
Correction").

    b += mean(Y - (Xq Q + b)), for each output channel

Y is the float layer's output, Q the rounded weights, and Xq what the quantized layers before it give. The mean leaves
out the rows where an activation hides the error.
"""

from collections.abc import Iterator

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context
from quantkit.algorithms.fitting.driver import fit_model
from quantkit.algorithms.fitting.solve import correct_biases
from quantkit.algorithms.fitting.turns import quantized_rows
from quantkit.algorithms.refit import REFIT
from quantkit.calibration.collect import Collected


def _propose(context: Context, current: Candidate, statistics: Collected) -> Iterator[Candidate]:
    return fit_model(context, current, quantized_rows, correct_biases)


BIAS_CORRECTION = Algorithm("bias correction", _propose, part_of=REFIT)
