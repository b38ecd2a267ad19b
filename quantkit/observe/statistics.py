"""Calibration of a model: tap every float activation, and run the calibrator."""

from collections.abc import Iterable

from quantkit.calibration.calibrator import collect
from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.calibration.statistics import Observed
from quantkit.graph.interface import Feedback
from quantkit.graph.model import Model, Tensor
from quantkit.kernels.affine import Range
from quantkit.observe.inner import expose_inner_values
from quantkit.observe.taps import tapped_program

_HISTOGRAM_VALUES = 8192
_HISTOGRAM_VALUES_PER_RUN = 256


def sampled_width(tensor: Tensor, nested: bool) -> int:
    most = _HISTOGRAM_VALUES_PER_RUN if nested else _HISTOGRAM_VALUES
    size_known = -1 not in (tensor.shape_signature or ())[1:]
    return max(min(tensor.size, most), 1) if size_known else most


def _floats(model: Model) -> list[Tensor]:
    return [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors() if tensor.is_float]


def calibration_program(model: Model, runner: Runner, *, histograms: bool, feedback: Feedback | None = None) -> Program:
    model = model.copy()
    keys = {tensor.key for tensor in _floats(model)} | expose_inner_values(model)
    return tapped_program(model, keys, sampled_width if histograms else None, runner, "the float model", feedback)


def observe_model(
    model: Model,
    runner: Runner,
    samples: Iterable[Sample],
    count: int | None,
    *,
    histograms: bool,
    feedback: Feedback | None = None,
) -> dict[str, Observed]:
    # An empty tensor shows no value, but any range serves it.
    empty = {t.key: Observed(Range(0.0, 0.0)) for t in _floats(model) if t.is_static and not t.size and t.data is None}
    program = calibration_program(model, runner, histograms=histograms, feedback=feedback)
    return empty | collect(runner, program, samples, count)
