"""Calibration: the range of every float activation and, if asked, its channels' moments and its histogram."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from quantkit.calibration.collect import Collected, collect
from quantkit.calibration.inner import expose_inner_values
from quantkit.calibration.observers import ChannelMoments, MinMax, Request, SampledHistogram
from quantkit.calibration.statistics import Observed, merge_into
from quantkit.graph.model import Model, Tensor
from quantkit.kernels.affine import Range
from quantkit.kernels.histogram import Histogram
from quantkit.runtime.program import Entry, Sample
from quantkit.runtime.runner import Runner

# A longer last axis holds a signal or a vocabulary, whose moments would be costly and of no use.
_MAX_CHANNELS = 8192
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_UNSEEN = Observed(Range(math.nan, math.nan))


@dataclass
class Calibrator:
    """Gathers a model's statistics while a task reads the samples."""

    model: Model
    runner: Runner
    entries: Sequence[Entry]
    histograms: bool = False
    channels: bool = False
    known: Collection[str] = ()
    """The keys of tensors that need no statistics."""
    xnnpack: bool = True
    """Without it no worker holds a second, packed copy of the weights."""
    observed: dict[str, Observed] = field(default_factory=dict)
    _calls: int = 0

    def observe(self, samples: Iterable[Sample], count: int | None = None) -> None:
        self.observed = self.statistics(self._counted(samples), count)

    def _counted(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self._calls += len(sample.calls)
            yield sample

    def observe_held_out(self, samples: Iterable[Sample]) -> None:
        """They widen the ranges too, but their channels' moments are also kept apart.

        Equalization fits every channel to its extremes, so only other samples can show how far those are passed.
        """
        for key, seen in self.statistics(self._counted(samples)).items():
            merge_into(self.observed, key, seen)
            self.observed[key] = replace(self.observed[key], held_channels=seen.channels, calls=self._calls)

    def set_any_range(self, observed: Mapping[str, Observed], samples: Iterable[Sample]) -> bool:
        """Whether these samples are among those that saved statistics were taken on, and gave a layer an extreme.

        Other samples reach the same extreme only at an activation's limit, which is a whole number, or in a channel
        that no input moves, which every sample reaches. The first half of the layers is left out, since those see
        small patches, and many photos have the same white or black one.
        """
        rest = iter(samples)
        on_one = self.statistics([next(rest)])
        on_rest = self.statistics(rest)
        layers = [op.output.key for op in self.model.ops() if op.kind in _LAYERS]
        for key in (key for key in layers[len(layers) // 2 :] if key in observed and key in on_one):
            ends = zip(observed[key].range, on_one[key].range, on_rest.get(key, _UNSEEN).range, strict=True)
            for saved, *own in ends:
                if saved % 1 and sum(math.isclose(saved, end, rel_tol=1e-6) for end in own) == 1:
                    return True
        return False

    def statistics(self, samples: Iterable[Sample], count: int | None = None) -> dict[str, Observed]:
        """By tensor key. A tensor that was never computed has none."""
        model = self.model.copy()
        floats = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors() if tensor.is_float]
        activations = [tensor for tensor in floats if tensor.data is None]
        by_channel = {tensor.key for tensor in _with_channels(model)} if self.channels else set()
        # Equalization weighs the outputs by their energy, which their histograms give.
        outputs = {tensor.key for subgraph in model.entry_subgraphs() for tensor in subgraph.outputs if self.channels}
        keys = [tensor.key for tensor in activations] + sorted(expose_inner_values(model))
        keys = [key for key in keys if key not in self.known]
        requests = [Request(key, ChannelMoments() if key in by_channel else MinMax()) for key in keys]
        requests += [Request(key, SampledHistogram()) for key in keys if self.histograms or key in outputs]
        collected = collect(
            model, requests, samples, self.runner, self.entries, count=count, title="Calibrating", xnnpack=self.xnnpack
        )

        # An empty tensor shows no value, but any range serves it.
        observed = {t.key: Observed(Range(0.0, 0.0)) for t in activations if t.is_static and not t.size}
        return observed | {key: seen for key in keys if (seen := _observed(key, collected))}


def _with_channels(model: Model) -> list[Tensor]:
    """The tensors whose last axis is sure to have its declared length. Only the batch may vary from call to call."""
    fixed = [graph for graph in model.entry_subgraphs() if all(-1 not in t.dimensions[1:] for t in graph.inputs)]
    tensors = (tensor for subgraph in fixed for tensor in subgraph.tensors())
    return [t for t in tensors if len(t.shape) > 1 and t.size and 1 < t.dimensions[-1] <= _MAX_CHANNELS]


def _observed(key: str, collected: Collected) -> Observed | None:
    channels = collected.get(Request(key, ChannelMoments()))
    extremes = channels.range if channels else collected.get(Request(key, MinMax()))
    if extremes is None or not extremes.low <= extremes.high:
        return None
    return Observed(extremes, collected.get(Request(key, SampledHistogram())) or Histogram(), channels)
