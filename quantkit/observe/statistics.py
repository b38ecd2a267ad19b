"""Calibration: the range, and perhaps a histogram, of every float activation."""

from collections.abc import Iterable, Sequence

from quantkit.calibration.runtime.program import Entry
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Model
from quantkit.kernels.affine import Range
from quantkit.kernels.histogram import Histogram
from quantkit.observe.collect import collect
from quantkit.observe.inner import expose_inner_values
from quantkit.observe.observers import MinMax, SampledHistogram
from quantkit.observe.request import Observer, Request


def calibrate_model(
    model: Model,
    samples: Iterable[Sample],
    runner: Runner,
    entries: Sequence[Entry],
    *,
    histograms: bool,
    count: int | None = None,
) -> dict[str, Observed]:
    """Statistics by tensor key. A tensor that was never computed has none."""
    model = model.copy()
    floats = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors() if tensor.is_float]
    activations = [tensor for tensor in floats if tensor.data is None]
    keys = [tensor.key for tensor in activations] + sorted(expose_inner_values(model))
    observers: list[Observer] = [MinMax(), SampledHistogram()] if histograms else [MinMax()]
    requests = [Request(key, observer) for key in keys for observer in observers]
    collected = collect(model, requests, samples, runner, entries, count=count, title="Calibrating")

    # An empty tensor shows no value, but any range serves it.
    observed = {tensor.key: Observed(Range(0.0, 0.0)) for tensor in activations if tensor.is_static and not tensor.size}
    for key in keys:
        if extremes := collected.get(Request(key, MinMax())):
            observed[key] = Observed(extremes, collected.get(Request(key, SampledHistogram())) or Histogram())
    return observed
