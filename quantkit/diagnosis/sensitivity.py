"""Ranks groups of ops by what their quantization alone does to the outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.diagnosis.attribution import Source, affordable, attribute
from quantkit.diagnosis.causes import Cause, activation_cause, weight_cause, wrong_weights
from quantkit.diagnosis.channels import MIN_ROWS
from quantkit.diagnosis.fake_quantization import DynamicRounding, FakeQuantization, RoundedConstants, Rounding
from quantkit.diagnosis.pair import Pair
from quantkit.diagnosis.stored_constants import bits_of, mismatch_db
from quantkit.diagnosis.traces import Trace
from quantkit.evaluation.evaluator import Evaluator, parts_in
from quantkit.formats.programs import export_program
from quantkit.graph.constants import real_values
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.kernels.measures import worst_db
from quantkit.kernels.symmetric import as_rows
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CASTS, TABLE
from quantkit.results.diagnosis import Sensitivity
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Runner

# In multiply-adds: about half a minute of one core.
_WORK = 8e11
# Only the worst few groups get a cause, since the rest would bury them.
_EXPLAINED = 5
# A group this far above the worst is no fault worth a sentence.
_NEGLIGIBLE_DB = 20.0


@dataclass(eq=False)
class _RankedGroup:
    """Tensors that share a scale, with the noise over signal that their quantization alone gives each output."""

    tensors: list[Tensor]
    ops: list[Op]
    """Those that write its tensors."""
    weights: Array | None = None
    activations: Array | None = None

    @property
    def sqnr_db(self) -> float:
        return worst_db(np.sum([part for part in (self.weights, self.activations) if part is not None], axis=0))


def rank(
    runner: Runner, pair: Pair, traces: Mapping[Tensor, Trace], samples: Sequence[Sample]
) -> tuple[tuple[Sensitivity, ...], int]:
    """The groups, the most sensitive first, and how many more the work did not stretch to measuring alone."""
    writer = pair.network.writer
    groups = [
        _RankedGroup(tensors, list(dict.fromkeys(op for t in tensors if t in writer for op in writer[t].ops)))
        for tensors in pair.network.scale_groups
    ]
    sources: list[tuple[_RankedGroup, str, Source]] = []
    for group in groups:
        if any(pair.constants.get(op) for op in group.ops):
            sources.append((group, "weights", partial(_weights, pair, traces, group.ops)))
        if roundings := _roundings(pair, traces, group):
            sources.append((group, "activations", partial(list, roundings)))
    if not sources:
        return (), 0
    calls = max(len(sample.calls) for sample in samples)
    count, runs = affordable(pair.model, len(sources), calls, len(samples), _WORK)
    reference = export_program(pair.model, runner, "the float model")
    evaluator = Evaluator(runner, reference, samples[:count], parts=parts_in(pair.model))
    effects = attribute(evaluator, pair.model, [source for _, _, source in sources], runs)
    for (group, part, _), effect in zip(sources, effects, strict=True):
        if effect.alone:
            setattr(group, part, effect.ratios)
    ranked = sorted((g for g in groups if g.weights is not None or g.activations is not None), key=lambda g: g.sqnr_db)
    sensitivities = tuple(
        _described(pair, traces, group, place < _EXPLAINED and group.sqnr_db < ranked[0].sqnr_db + _NEGLIGIBLE_DB)
        for place, group in enumerate(ranked)
    )
    return sensitivities, len({group for group, _, _ in sources}) - len(ranked)


def _roundings(pair: Pair, traces: Mapping[Tensor, Trace], group: _RankedGroup) -> list[FakeQuantization]:
    found: list[FakeQuantization] = [
        Rounding(tensor.key, trace.grid, trace.channels)
        for tensor in group.tensors
        if (trace := traces.get(tensor)) and trace.grid
    ]
    return found + [DynamicRounding(op.key) for op in group.ops if pair.precision(op) == "dynamic" and _is_dense(op)]


def _is_dense(op: Op) -> bool:
    return (layer := layer_of(op)) is not None and not layer.is_lookup


def _weights(pair: Pair, traces: Mapping[Tensor, Trace], ops: Sequence[Op]) -> list[FakeQuantization]:
    return [RoundedConstants(op.key, values) for op in ops if (values := _constants(pair, traces, op))]


def _is_equalized(traces: Mapping[Tensor, Trace], op: Op) -> bool:
    """Or may be, since a few rows cannot show it. Taking equalization for a fault would be worse."""
    near = [traces[tensor] for tensor in (*op.operands, *op.outputs) if tensor in traces]
    return any(trace.channels or len(trace.values) < MIN_ROWS for trace in near)


def _constants(pair: Pair, traces: Mapping[Tensor, Trace], op: Op) -> dict[int, Array]:
    """The twin's constants as real values in the float model's units, by input position."""
    values = {position: real_values(stored) for position, stored in pair.constants.get(op, {}).items()}
    if not _is_equalized(traces, op):
        return values
    layer = layer_of(op)
    if layer is None or layer.spec.position not in values:
        return {}
    weights = values[layer.spec.position] / pair.gains[op].of(layer)
    if layer.spec.bias is None or (data := traces.get(layer.data)) is None:
        return {layer.spec.position: weights}
    # The stored bias is in other units, so take the float one, corrected as the quantizer would.
    mean = np.nan_to_num(data.channels.backward(data.values) if data.channels else data.values).mean(axis=0)
    change = weights - layer.weights.values
    if op.kind == "TRANSPOSE_CONV" or len(mean) != change.shape[-1]:
        return {layer.spec.position: weights}
    drift = as_rows(change * mean, layer.spec.axis).sum(axis=1)
    return {layer.spec.position: weights, layer.spec.bias: (layer.bias.values if layer.bias else 0) - drift}


def _described(pair: Pair, traces: Mapping[Tensor, Trace], group: _RankedGroup, explained: bool) -> Sensitivity:
    weights, activations = (None if part is None else worst_db(part) for part in (group.weights, group.activations))
    first = group.ops[0] if group.ops else None
    by_weights = activations is None or (weights is not None and weights < activations)
    return Sensitivity(
        at=tuple(op.key for op in group.ops),
        type=first.type if first else "INPUT",
        name=first.name if first else group.tensors[0].name,
        sqnr_db=group.sqnr_db,
        weights_sqnr_db=weights,
        activations_sqnr_db=activations,
        **(_cause(pair, traces, group, by_weights).fields(pair.adviser) if explained else {}),
    )


def _cause(pair: Pair, traces: Mapping[Tensor, Trace], group: _RankedGroup, by_weights: bool) -> Cause:
    """The cause, for the weights or the activations, whichever do more harm."""
    if not by_weights:
        readers = [op for t in group.tensors for node in pair.network.readers[t] for op in node.ops]
        own = {tensor: traces[tensor] for tensor in group.tensors if tensor in traces}
        ops = [*group.ops, *(readers if any(trace.grid for trace in own.values()) else ())]
        fixed = any(op.kind in TABLE and TABLE[op.kind].fixed for op in group.ops)
        return activation_cause(own, [op for op in dict.fromkeys(ops) if op.kind not in CASTS], fixed)

    def own_error(op: Op) -> float:
        return (op.outputs and op.output in traces and traces[op.output].own_sqnr_db) or np.inf

    op = min((op for op in group.ops if pair.constants.get(op)), key=own_error)
    layer = layer_of(op)
    if layer and (stored := pair.constants[op].get(layer.spec.position)):
        gains = pair.gains[op]
        seen = layer.weights.values * (gains.of(layer) if _is_equalized(traces, op) else 1)
        if (found := mismatch_db(seen, stored)) is not None:
            return wrong_weights(found)
        return weight_cause(op, as_rows(seen, layer.spec.axis), len(gains.inputs), stored, bits_of(stored))
    position, stored = max(pair.constants[op].items(), key=lambda item: item[1].size)
    return weight_cause(op, op.input(position).values.reshape(1, -1), 1, stored, bits_of(stored))
