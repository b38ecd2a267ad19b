"""What precision changes cost: in size, in estimated latency, and in ops and casts that break up an integer graph."""

from collections.abc import Collection
from typing import NamedTuple

from quantkit.algorithms.algorithm import Candidate
from quantkit.graph.model import Op, Tensor
from quantkit.plan.nodes import Network
from quantkit.plan.work import PER_OP, PER_VALUE, op_work
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.tuning.space import WIDE_INTERFACE, SearchSpace, Setting, State, raised_ops

# The tables of one more op and tensor in the file.
_BYTES_PER_CAST = 150
# A cast counts as this much of a raised op, since equalization may put a float multiplier beside it.
_CAST_AS_OPS = 0.6
# Wider inputs and outputs change the application, which counts as much as raising this share of the ops.
_INTERFACE_AS_SHARE_OF_OPS = 0.1


class Price(NamedTuple):
    """Of going from one state to another."""

    cost: float
    """The mean of three shares of the starting model: of its size, its time and its ops."""
    size_bytes: float
    time_share: float


class _Amounts(NamedTuple):
    size: float
    time: float
    ops: float


class Costs:
    def __init__(self, space: SearchSpace, network: Network, start_bytes: int) -> None:
        self._start_bytes = start_bytes
        self._space = space
        self._network = network
        self._work = {key: op_work(op) for key, op in space.ops.items()}
        # Some ops came quantized, or compute in integers anyway.
        self._fixed_time = sum(
            op_work(op) * space.target.time_of(op, "int8")
            for graph in network.subgraphs
            for op in graph.ops
            if not (op.float_inputs() or op.float_outputs())
        )
        planned = sum(self._time(key, space.start[key].precision) for key in space.ops)
        self._start_time = max(self._fixed_time + planned, 1)
        all_raised = sum(self._time(key, "int16" if space.keeps_integers else "float") for key in space.ops)
        # Where raising every op would more than double the time, that is the unit. Time would otherwise outweigh any
        # accuracy, and leave a ruined model as it is.
        self._time_unit = max(self._start_time, all_raised - planned)
        self._weights = {key: _weight_count(op) for key, op in space.ops.items()}
        self._tensors: dict[str, list[Tensor]] = {key: [] for key in space.ops}
        for node in network.nodes:
            for op in (op for op in node.ops if op.key in space.ops):
                self._tensors[op.key] += [*node.activations, *node.writes]

    def neighbours(self, keys: Collection[str]) -> set[str]:
        """These ops and those that share a tensor with them, whose changes cost something else once these change."""
        return {key for at in keys for tensor in self._tensors[at] for key in self._ends(tensor)} | set(keys)

    def of(self, state: State) -> float:
        """The starting model costs 1."""
        return 1 + self.change(State(), state).cost

    def of_model(self, candidate: Candidate, size_bytes: int) -> float:
        """Of any quantized form of the model, whatever its scheme: the mean of its shares of the size and the time."""
        choices = candidate.plan.choices
        ops = (op for op in candidate.planner.model.ops() if op.key in choices)
        time = sum(op_work(op) * self._space.target.time_of(op, choices[op.key].precision) for op in ops)
        return (size_bytes / self._start_bytes + (self._fixed_time + time) / self._time_unit) / 2

    def change(self, before: State, after: State) -> Price:
        changed = sorted(raised_ops(before ^ after))
        first = self._amounts(before, changed)
        second = self._amounts(after, changed)
        size = second.size - first.size
        time = second.time - first.time
        ops_share = (second.ops - first.ops) / len(self._work)
        cost = (size / self._start_bytes + time / self._time_unit + ops_share) / 3
        return Price(cost, size, time / self._start_time)

    def _amounts(self, state: State, keys: list[str]) -> _Amounts:
        """Of these ops, and of the casts on their tensors."""
        size = time = 0.0
        ops = _INTERFACE_AS_SHARE_OF_OPS * len(self._work) if WIDE_INTERFACE in state else 0.0
        for key in keys:
            setting = self._space.setting(key, state)
            size += self._weights[key] * _bits_per_weight(setting) / 8
            size += _BYTES_PER_CAST if setting.precision == "weight-only" else 0
            time += self._time(key, setting.precision)
            ops += _activation_type(setting) != _activation_type(self._space.start[key])
        for tensor in dict.fromkeys(tensor for key in keys for tensor in self._tensors[key]):
            casts = self._casts(tensor, state)
            size += casts * _BYTES_PER_CAST
            time += casts * (PER_OP + 2 * PER_VALUE * tensor.size)
            ops += casts * _CAST_AS_OPS
        return _Amounts(size, time, ops)

    def _time(self, key: str, precision: str) -> float:
        return self._work[key] * self._space.target.time_of(self._space.ops[key], precision)

    def _casts(self, tensor: Tensor, state: State) -> int:
        dtypes = {_activation_type(self._space.setting(key, state)) for key in self._ends(tensor)}
        if tensor in self._network.inputs or tensor in self._network.outputs:
            dtypes.add("int16" if WIDE_INTERFACE in state else self._space.io)
        return len(dtypes) - 1

    def _ends(self, tensor: Tensor) -> list[str]:
        """The ops that write or read it."""
        nodes = [self._network.writer.get(tensor), *self._network.readers[tensor]]
        return [op.key for node in nodes if node for op in node.ops if op.key in self._work]


def _weight_count(op: Op) -> int:
    return sum(tensor.size for _, tensor in op.float_inputs() if tensor.data is not None and len(tensor.shape) > 1)


def _bits_per_weight(setting: Setting) -> int:
    if setting.bits:
        return setting.bits
    return 8 if setting.precision in INTEGER_SCHEMES else 16 if setting.precision == "float16" else 32


def _activation_type(setting: Setting) -> str:
    return setting.precision if setting.precision in INTEGER_SCHEMES else "float"
