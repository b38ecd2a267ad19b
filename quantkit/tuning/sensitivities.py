"""The table of sensitivities: the error that each rounding causes, and the precision changes that would remove it.

Each is measured by putting that one rounding into the float model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from quantkit.algorithms.algorithm import Candidate
from quantkit.diagnosis.attribution import Source, affordable, attribute
from quantkit.diagnosis.fake_quantization import DynamicRounding, FakeQuantization, RoundedConstants, Rounding
from quantkit.diagnosis.stored_constants import narrow_constants
from quantkit.graph.constants import real_values
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.kernels import Array
from quantkit.kernels.measures import decibels
from quantkit.ops.layers import layer_of
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.tasks.task import Task
from quantkit.tuning.importance import ImportanceSampler
from quantkit.tuning.space import WIDE_INTERFACE, ChangeKind, SearchSpace, State, has_weights

# The sampler draws the hardest samples, so more than these would change the ranking little.
_MAX_SAMPLES = 24
# Compensated rounding and the refit leave about this share of the error of weights that are rounded to nearest.
_LEFT_BY_FITTING = 0.25


class Origin(Enum):
    ACTIVATIONS = auto()
    INTERFACE = auto()
    WEIGHTS = auto()


@dataclass(frozen=True)
class RoundingSensitivity:
    origin: Origin
    name: str
    """Of the tensor that is rounded, or of the op whose weights are."""
    ratios: Array
    """What it adds to the ratio of each measure that the search steers by."""
    needs: State | None
    """None or empty if no change that is allowed removes it."""

    def remains_in(self, state: State) -> bool:
        return not (self.needs and self.needs <= state)


@dataclass(frozen=True)
class _Share:
    """The fraction of one measured error that one set of changes removes."""

    origin: Origin
    name: str
    fraction: float
    needs: State | None


_Measurement = tuple[Source, list[_Share]]


def measure_sensitivities(
    task: Task, start: Candidate, space: SearchSpace, sampler: ImportanceSampler, work: float, stop: Callable[[], bool]
) -> list[RoundingSensitivity]:
    """`work` is about how many multiply-adds it may take. It returns nothing if it is stopped."""
    measurements = [*_activations(start, space), *_layers(start, space)]
    if not task.tunes_activations:
        # A decoder's runs are slow, so none is spent on a rounding that no change removes.
        measurements = [(source, shares) for source, shares in measurements if any(share.needs for share in shares)]
    if not measurements:
        return []
    model = task.view(start.planner.model)
    count, runs = affordable(model, len(measurements), sampler.calls, _MAX_SAMPLES, work)
    draw = sampler.draw(count, sampler.evaluator.like_reference(model))
    effects = attribute(draw.evaluator, model, [source for source, _ in measurements], runs, draw.ratios, stop)
    return [
        RoundingSensitivity(share.origin, share.name, share.fraction * effect.ratios, share.needs)
        for (_, shares), effect in zip(measurements, effects, strict=False)
        for share in shares
        if share.fraction
    ]


def after_fitting(found: Sequence[RoundingSensitivity]) -> list[RoundingSensitivity]:
    return [
        replace(item, ratios=_LEFT_BY_FITTING * item.ratios) if item.origin is Origin.WEIGHTS else item
        for item in found
    ]


def remaining_db(found: Sequence[RoundingSensitivity], state: State) -> float:
    """The sum of the errors that a state leaves."""
    return decibels(sum(float(item.ratios.sum()) for item in found if item.remains_in(state)))


def without_float_weights(found: Sequence[RoundingSensitivity], mark_db: float) -> list[RoundingSensitivity]:
    """Weights stay narrow unless they are the fault: as many as together leave the model above the mark."""
    spared = list(found)
    floats = [
        place
        for place, item in enumerate(found)
        if any(change.kind is ChangeKind.FLOAT_WEIGHTS for change in item.needs or ())
    ]
    together = 0.0
    for place in sorted(floats, key=lambda place: found[place].ratios.max()):
        together += found[place].ratios.max()
        if decibels(together) < mark_db:
            break
        spared[place] = replace(found[place], needs=None)
    return spared


def predicted_ratios(start: Array, sensitivities: Sequence[RoundingSensitivity], state: State) -> Array:
    """Of a state, if errors add in power. What the sensitivities do not explain of the start's ratios stays."""
    explained = sum((item.ratios for item in sensitivities), np.zeros_like(start))
    removed = sum((item.ratios for item in sensitivities if not item.remains_in(state)), np.zeros_like(start))
    return start - removed * np.minimum(start / np.where(explained > 0, explained, 1), 1)


def _activations(start: Candidate, space: SearchSpace) -> Iterator[_Measurement]:
    network = start.planner.network
    plan = start.plan
    for tensors in network.scale_groups:
        nodes = [node for t in tensors for node in (network.writer.get(t), *network.readers[t]) if node]
        grids = {t.key: plan.written[t.key] for t in tensors if t.key in plan.written}
        for read in (read for node in nodes for read in node.reads if read.tensor in tensors):
            if grid := plan.read.get((read.owner, read.position)):
                grids.setdefault(read.tensor.key, grid)
        if not grids:
            continue
        roundings: list[FakeQuantization] = [Rounding(key, grid) for key, grid in grids.items()]
        needs = space.wide_activations(op for node in nodes for op in node.ops)

        # An 8-bit input or output is rounded whatever the ops do, though the rest of its group can leave its scale.
        ports = [tensor for tensor in tensors if tensor in network.inputs or tensor in network.outputs]
        at_port = len(ports) / len(tensors) if space.io in ("int8", "uint8") else 0.0
        shares = [_Share(Origin.ACTIVATIONS, tensors[0].name, 1 - at_port, needs)]
        if at_port:
            wide = needs | {WIDE_INTERFACE} if needs is not None and space.may_widen_interface else None
            shares.append(_Share(Origin.INTERFACE, ports[0].name, at_port, wide))
        yield partial(list, roundings), shares


def _layers(start: Candidate, space: SearchSpace) -> Iterator[_Measurement]:
    edges = Edges(*start.quantized.subgraphs)
    twins = {op.key: op for op in start.quantized.ops()}
    for key, op in space.ops.items():
        layer = layer_of(op)
        if space.start[key].precision == "dynamic" and layer and not layer.is_lookup:
            share = _Share(Origin.ACTIVATIONS, layer.data.name, 1.0, space.exact_inputs(op))
            yield partial(list, [DynamicRounding(key)]), [share]
        if key in twins and (stored := narrow_constants(op, twins[key], edges)):
            yield partial(_rounded_constants, key, stored), list(_weight_shares(op, space))


def _weight_shares(op: Op, space: SearchSpace) -> Iterator[_Share]:
    """One for each wider form of the weights. Each further bit leaves a quarter of the noise."""
    if not has_weights(op) and space.start[op.key].precision in INTEGER_SCHEMES:
        # Any other constant of an integer op has the type of the op's activations, and widens with them.
        yield _Share(Origin.ACTIVATIONS, f"the constant of {op.name}", 1.0, space.wide_activations([op]))
        return
    start_bits = space.start[op.key].bits or 8
    left = 1.0
    for bits, needs in space.wider_weights(op).items():
        remains = 4.0 ** (start_bits - bits) if bits else 0.0
        yield _Share(Origin.WEIGHTS, op.name, left - remains, needs)
        left = remains
    yield _Share(Origin.WEIGHTS, op.name, left, None)


def _rounded_constants(key: str, stored: dict[int, Tensor]) -> list[FakeQuantization]:
    return [RoundedConstants(key, {position: real_values(tensor) for position, tensor in stored.items()})]
