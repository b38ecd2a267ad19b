"""Each set of weights with all the layers that use it, in any signature, loop or branch."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum

from quantkit.algorithms.equalization.gains import is_gain
from quantkit.algorithms.fitting.rows import group_count
from quantkit.analysis.sharing import weight_readers
from quantkit.graph.codes import ACTIVATION_LIMITS
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor
from quantkit.ops import recurrent
from quantkit.ops.layers import Layer, WeightFormat, layer_of
from quantkit.plan.plan import Plan
from quantkit.results.model import Skipped

_REARRANGING = ("RESHAPE", "TRANSPOSE", "CONCATENATION")


class Skip(Enum):
    """Why a layer was left out of a fit, in whole or in part."""

    NO_SOLVER = "they have no fit: only convolutions and dense layers with the usual activations do"
    TIED = "their weights are shared with an op that uses them in another way, and fitting would store them twice"
    SHARED = "they share their weights, so this step changes only their biases"
    REPEATED = "several blocks use the same weights, so no one Hessian describes their inputs"
    VARYING_SIZE = "their inputs vary in size, and they share weights or lie in a loop or a stateful model"
    ON_A_GRID = "their weights lie on a grid already, and are stored as they are"
    NO_ROWS = "too few of the samples reach them"
    NOT_FINITE = "their inputs are too large or not finite"
    OVERFLOW = "the fitted values would overflow the kernel"


@dataclass
class Skips:
    """The ops that a step left out."""

    ops: dict[Skip, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, reason: Skip, *ops: Op) -> None:
        self.ops[reason] |= dict.fromkeys(op.key for op in ops)

    def listed(self) -> tuple[Skipped, ...]:
        return tuple(Skipped(reason.value, tuple(keys)) for reason, keys in self.ops.items())


@dataclass(frozen=True, eq=False)
class User:
    """One layer that reads a Weight."""

    layer: Layer
    """In the float model."""
    twin: Layer
    """In the quantized model. A fit changes this one."""
    subgraph: Subgraph
    """Of the float model."""
    place: int
    """Its position in the order in which the model's ops first run."""
    reader: str
    """The kind of the one op that computes with its output, if there is just one."""


@dataclass(frozen=True, eq=False)
class Weight:
    """Float values that are fitted once, and stored once, for all their users."""

    users: tuple[User, ...]
    form: WeightFormat | None
    """None for float16."""
    tied: bool = False
    """Whether some other op reads these values too, in a way that a fit for the users would not suit."""
    followers: tuple[User, ...] = ()
    """The layers that read it in signatures without samples. They take no part in the fit, but get its result."""
    tables: tuple[Layer, ...] = ()
    """The quantized model's lookups of the same values, as when a decoder's head shares its table of tokens."""

    @property
    def ops(self) -> list[Op]:
        return [user.layer.op for user in self.users]

    def spread(self) -> None:
        """Give all that reads it the values that its first user now has."""
        fitted = self.users[0].twin.weights
        for layer in (*(user.twin for user in (*self.users, *self.followers)), *self.tables):
            layer.weights.data = fitted.data
            layer.weights.quantization = fitted.quantization


def weights_of(model: Model, quantized: Model, plan: Plan, skips: Skips, reached: Collection[str]) -> list[Weight]:
    """The rounded weights that can be fitted, in the order of their first use. The others are noted in `skips`.

    `reached` are the keys of the ops that the samples run.
    """
    edges = Edges(*model.subgraphs)
    quantized_edges = Edges(*quantized.subgraphs)
    twins = {op.key: op for op in quantized.ops()}

    users: dict[Op, User] = {}
    lookups: dict[Op, Layer] = {}
    for place, (subgraph, op) in enumerate(_in_running_order(model.entry_subgraphs())):
        layer = layer_of(op)
        if op.kind in recurrent.FUSED and op.key in plan.choices and plan.choices[op.key].precision != "float":
            skips.add(Skip.NO_SOLVER, op)
        twin = layer_of(twins[op.key], quantized_edges) if layer and op.key in twins else None
        if layer and twin and layer.weights.is_float and not twin.weights.is_float:
            if layer.is_lookup:
                lookups[op] = twin
            elif op.kind == "DEPTHWISE_CONV_2D" and layer.width == 1:
                continue  # A single weight with a scale of its own is stored exactly.
            elif layer.data.data is None and op.activation in ACTIVATION_LIMITS:
                users[op] = User(layer, twin, subgraph, place, _reader_kind(op.output, edges))
            else:
                skips.add(Skip.NO_SOLVER, op)

    readers = weight_readers(model)
    weights: list[Weight] = []
    placed: set[Op] = set()
    for op, user in users.items():
        if op in placed:
            continue
        form = plan.choices[op.key].weights
        # A layer that keeps the values in another form has a copy of its own anyway.
        sharers = [other for other in readers[op] if other.key in plan.choices and _same_form(plan, other, op)]
        tables = [other for other in sharers if other in lookups and _has_rows_of(lookups[other], user.twin)]
        layers = [other for other in sharers if other not in tables]
        if not all(other in users and _use_of(users[other]) == _use_of(user) for other in layers):
            weights.append(Weight((user,), form, tied=True))
            continue
        placed.update(layers)
        everyone = [users[other] for other in layers]
        fitted = [one for one in everyone if one.layer.op.key in reached] or everyone
        followers = tuple(one for one in everyone if one not in fitted)
        weights.append(Weight(tuple(fitted), form, False, followers, tuple(lookups[other] for other in tables)))
    return weights


def _has_rows_of(table: Layer, layer: Layer) -> bool:
    """Whether the table's rows are the layer's output channels, so that one set of scales serves both."""
    return layer.op.kind == "FULLY_CONNECTED" and table.weights.shape == layer.weights.shape


def _same_form(plan: Plan, first: Op, second: Op) -> bool:
    """Whether both round the values alike."""
    ours, theirs = (plan.choices[op.key] for op in (first, second))
    return ours.precision != "float" and ours.weights == theirs.weights


def _use_of(user: User) -> tuple[object, ...]:
    return user.layer.op.kind, user.layer.weights.shape, group_count(user.layer)


def _in_running_order(subgraphs: list[Subgraph]) -> Iterator[tuple[Subgraph, Op]]:
    for subgraph in subgraphs:
        for op in subgraph.ops:
            yield from _in_running_order(list(op.subgraphs.values()))
            yield subgraph, op


def _reader_kind(tensor: Tensor, edges: Edges) -> str:
    """It looks past the ops that rearrange or join values, as those before a detector's sigmoid do."""
    while (reader := edges.only_consumer(tensor)) and (reader.kind in _REARRANGING or is_gain(reader)):
        tensor = reader.output
    return reader.kind if reader else ""
