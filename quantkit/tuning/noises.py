"""Splits the starting model's error into parts, each with the upgrades that would remove it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from quantkit.algorithms.algorithm import Candidate
from quantkit.diagnosis.attribution import Source, affordable, attribute
from quantkit.diagnosis.fake_quantization import Constants, Disturbance, InputRounding, Rounding
from quantkit.diagnosis.regions import scale_groups
from quantkit.diagnosis.weights import narrow_constants
from quantkit.formats.programs import export_program
from quantkit.graph.constants import real_values
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.job import Job
from quantkit.kernels import Array
from quantkit.ops.layers import layer_of
from quantkit.tuning.panel import Panel
from quantkit.tuning.upgrades import Ladder, State

# In multiply-adds: about a minute of one core.
_WORK = 1e12
_MOST_SAMPLES = 24


@dataclass(frozen=True)
class Noise:
    ratios: Array
    """What it adds to each output's noise over signal."""
    needs: State


_Shares = list[tuple[float, State]]


def measure_noises(job: Job, start: Candidate, ladder: Ladder, panel: Panel, stop: Callable[[], bool]) -> list[Noise]:
    parts = [*_activations(start, ladder), *_layers(start, ladder)]
    if not parts:
        return []
    model = start.planner.model
    count, runs = affordable(model, len(parts), panel.calls, _MOST_SAMPLES, _WORK)
    reference = export_program(model, job.runner, "the float model", job.recipe.feedback)
    evaluator, weigh = panel.draw(job.runner, reference, count)
    effects = attribute(evaluator, model, [source for source, _ in parts], runs, weigh, stop)
    return [
        Noise(share * effect.ratios, needs)
        for (_, shares), effect in zip(parts, effects, strict=False)
        for share, needs in shares
    ]


def _activations(start: Candidate, ladder: Ladder) -> Iterator[tuple[Source, _Shares]]:
    network, plan = start.planner.network, start.plan
    for tensors in scale_groups(network):
        nodes = [node for t in tensors for node in (network.writer.get(t), *network.readers[t]) if node]
        grids = {t.key: plan.written[t.key] for t in tensors if t.key in plan.written}
        for read in (read for node in nodes for read in node.reads if read.tensor in tensors):
            if grid := plan.read.get((read.owner, read.position)):
                grids.setdefault(read.tensor.key, grid)
        needs = ladder.wide_activations(op for node in nodes for op in node.ops)
        at_edge = any(tensor in network.inputs or tensor in network.outputs for tensor in tensors)
        if needs and grids:
            # Integer inputs and outputs are rounded whatever the ops do, though a group can stop sharing their scale.
            share = 1 - 1 / len(tensors) if at_edge and ladder.io in ("int8", "uint8") else 1.0
            roundings: list[Disturbance] = [Rounding(key, grid) for key, grid in grids.items()]
            yield partial(list, roundings), [(share, needs)]


def _layers(start: Candidate, ladder: Ladder) -> Iterator[tuple[Source, _Shares]]:
    edges, twins = Edges(*start.quantized.subgraphs), {op.key: op for op in start.quantized.ops()}
    for key, op in ladder.ops.items():
        layer, setting = layer_of(op), ladder.start[key]
        if setting.precision == "dynamic" and layer and not layer.is_lookup and (needs := ladder.exact_inputs(op)):
            yield partial(list, [InputRounding(key)]), [(1.0, needs)]
        stored = narrow_constants(op, twins[key], edges) if key in twins else {}
        shares, left = [], 1.0
        for bits, needs in ladder.wider_weights(op) if stored else ():
            remains = 4.0 ** ((setting.bits or 8) - bits) if bits else 0.0
            shares.append((left - remains, needs))
            left = remains
        if shares:
            yield partial(_constants, op, twins[key], stored), shares


def _constants(op: Op, twin: Op, stored: dict[int, Tensor]) -> list[Disturbance]:
    values = {position: real_values(tensor) for position, tensor in stored.items()}
    layer = layer_of(op)
    if layer and layer.spec.bias is not None and (bias := twin.optional(layer.spec.bias)) and bias.data is not None:
        values[layer.spec.bias] = real_values(bias)  # It was corrected for these weights.
    return [Constants(op.key, values)]
