"""What upgrades cost: in size, in estimated latency, and in ops and casts that break up an integer graph."""

from collections.abc import Collection

from quantkit.diagnosis.work import PER_OP, PER_VALUE, op_work
from quantkit.graph.model import Tensor
from quantkit.plan.nodes import Network
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.tuning.upgrades import Ladder, State, raised_ops

# Time per multiply-add, over that of int8, as on processors with integer dot products.
_SLOWDOWN = {"int8": 1.0, "dynamic": 1.3, "int16": 2.0, "float": 2.0, "weight-only": 2.0, "float16": 2.0}
_BYTES_PER_CAST = 150
# Equalization may put a float multiplier beside a cast.
_CAST_AS_OPS = 0.6


class Costs:
    """Each of the three is counted as a share of the starting model's, and they weigh alike."""

    def __init__(self, ladder: Ladder, network: Network, start_bytes: int) -> None:
        self._ladder, self._network, self.start_bytes = ladder, network, start_bytes
        self._work = {key: op_work(op) for key, op in ladder.ops.items()}
        self._start_work = max(sum(w * _SLOWDOWN[ladder.start[key].precision] for key, w in self._work.items()), 1)
        self._tensors: dict[str, list[Tensor]] = {key: [] for key in ladder.ops}
        for node in network.nodes:
            for op in (op for op in node.ops if op.key in ladder.ops):
                self._tensors[op.key] += [*node.activations, *node.writes]
        self._weights = {
            key: sum(t.size for _, t in op.float_inputs() if t.data is not None and len(t.shape) > 1)
            for key, op in ladder.ops.items()
        }

    def neighbours(self, keys: Collection[str]) -> set[str]:
        """The ops whose upgrades cost something else once these have changed."""
        return {key for at in keys for tensor in self._tensors[at] for key in self._ends(tensor)} | set(keys)

    def of(self, state: State) -> float:
        return 1 + self.change(State(), state, raised_ops(state))[0]

    def size(self, state: State) -> float:
        return self.start_bytes + self.change(State(), state, raised_ops(state))[1]

    def change(self, before: State, after: State, keys: Collection[str]) -> tuple[float, float]:
        """In cost, and in bytes. `keys` are the ops that differ."""
        size, work, ops = (b - a for a, b in zip(self._parts(before, keys), self._parts(after, keys), strict=True))
        return (size / self.start_bytes + work / self._start_work + ops / len(self._work)) / 3, size

    def _parts(self, state: State, keys: Collection[str]) -> tuple[float, float, float]:
        size = work = ops = 0.0
        for key in sorted(keys):
            setting, start = self._ladder.setting(key, state), self._ladder.start[key]
            narrow = 8 if setting.precision in INTEGER_SCHEMES else 16 if setting.precision == "float16" else 32
            size += self._weights[key] * (setting.bits or narrow) / 8
            size += _BYTES_PER_CAST * (setting.precision == "weight-only")
            work += self._work[key] * _SLOWDOWN[setting.precision]
            ops += _dtype(setting.precision) != _dtype(start.precision)
        for tensor in dict.fromkeys(tensor for key in sorted(keys) for tensor in self._tensors[key]):
            dtypes = {_dtype(self._ladder.setting(key, state).precision) for key in self._ends(tensor)}
            if tensor in self._network.inputs or tensor in self._network.outputs:
                dtypes.add(self._ladder.io)
            casts = len(dtypes) - 1
            size += casts * _BYTES_PER_CAST
            work += casts * (PER_OP + 2 * PER_VALUE * tensor.size)
            ops += casts * _CAST_AS_OPS
        return size, work, ops

    def _ends(self, tensor: Tensor) -> list[str]:
        nodes = [self._network.writer.get(tensor), *self._network.readers[tensor]]
        return [op.key for node in nodes if node for op in node.ops if op.key in self._work]


def _dtype(precision: str) -> str:
    return precision if precision in INTEGER_SCHEMES else "float"
