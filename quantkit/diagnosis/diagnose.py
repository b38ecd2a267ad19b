"""From two models and some samples to a diagnosis."""

import itertools
from collections.abc import Iterable

import numpy as np

from quantkit.diagnosis.pair import Pair
from quantkit.diagnosis.sensitivity import rank
from quantkit.diagnosis.traces import Trace, trace
from quantkit.graph.model import Model, Op, Tensor
from quantkit.ops.table import CASTS
from quantkit.plan.advice import Adviser
from quantkit.results.diagnosis import Diagnosis, Distribution, LayerError
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Runner

# Enough to rank layers. Each one more costs a run of every variant of the model.
DIAGNOSIS_SAMPLES = 32
# The bars of a layer's histogram in the report.
_BINS = 48
# The percentiles between which the values count as using the range.
_MIDDLE = (0.1, 99.9)


def diagnose(runner: Runner, model: Model, quantized: Model, samples: Iterable[Sample], adviser: Adviser) -> Diagnosis:
    """The models are as imported, and stay so. The samples come from a Store, and only the first few are used."""
    chosen = list(itertools.islice(samples, DIAGNOSIS_SAMPLES))
    pair = Pair(model, quantized, adviser, runner)
    traces = trace(runner, pair, chosen)
    layers = []
    unmatched = 0
    for subgraph in pair.network.entries:
        for tensor in (tensor for tensor in subgraph.inputs if tensor in traces):
            grid = traces[tensor].grid
            layers.append(_layer(None, tensor, grid.dtype if grid else "float", traces[tensor]))
        for op in _in_running_order(subgraph.ops):
            for tensor in op.float_outputs():
                if tensor in traces:
                    layers.append(_layer(op, tensor, pair.precision(op), traces[tensor]))
                unmatched += tensor not in pair.matches.tensors
    sensitivities, unranked = rank(runner, pair, traces, chosen)
    return Diagnosis(
        samples=len(chosen),
        layers=tuple(layers),
        sensitivities=sensitivities,
        unmatched=unmatched,
        unranked=unranked,
    )


def _in_running_order(ops: list[Op]) -> Iterable[Op]:
    """With the ops of a loop or branch before the op that calls them, and without casts."""
    for op in ops:
        for called in dict.fromkeys(op.subgraphs.values()):
            yield from _in_running_order(called.ops)
        if op.kind not in (*CASTS, "FAKE_QUANT"):
            yield op


def _layer(op: Op | None, tensor: Tensor, precision: str, found: Trace) -> LayerError:
    values = found.finite.astype(np.float64)
    grid = found.grid
    low, high = found.extremes
    places = np.clip((values - low) * (_BINS / (high - low) if high > low else 0), 0, _BINS - 1).astype(int)
    middle = np.clip(np.percentile(values, _MIDDLE), *grid.range) if grid else None
    return LayerError(
        at=op.key if op else "",
        type=op.type if op else "INPUT",
        _addresses=tuple(key for _, _, key in op.identities) if op else (),
        name=tensor.name,
        precision=precision,
        sqnr_db=found.sqnr_db,
        own_sqnr_db=found.own_sqnr_db,
        clipped=100 * float((found.beyond() > 0).mean()) if grid else None,
        range_used=100 * float(middle[1] - middle[0]) / grid.range.span if grid and middle is not None else None,
        range=(grid.range.low, grid.range.high) if grid else None,
        histogram=Distribution(low, high, tuple(np.bincount(places, minlength=_BINS).tolist())),
    )
