"""Moves transposes through the ops that work in any layout, to where they cancel.

A converter that starts from channels-first puts a transpose on each side of every convolution. Pushing one through a
single op can add more than it removes, so a whole region changes its layout at once, and only if fewer values are then
transposed. The tensors outside the region keep their layout, and so do the model's inputs and outputs.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from quantkit.graph.build import Builder, new_op
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops.layers import layer_of
from quantkit.ops.table import ELEMENTWISE
from quantkit.passes.identities import is_reshape_of, order_of
from quantkit.passes.permuting import Order, inverse, orders_around, permuted_op, permuted_tensor

# Starting an op takes about as long as moving this many values, so one large transpose beats three small ones.
_VALUES_PER_OP = 2000


def _then(first: Order, second: Order) -> Order:
    return tuple(first[axis] for axis in second)


def _is_identity(order: Order) -> bool:
    return list(order) == sorted(order)


class _Region:
    """Ops that would work in another layout, with the order of each of their tensors."""

    def __init__(self, edges: Edges, seed: Tensor, order: Order) -> None:
        self.edges = edges
        self.ops: dict[Op, None] = {}
        self.orders = {seed: order}
        self.saving = 0
        """How many fewer values would be transposed."""

    def grow(self, admits: Callable[[Op], bool]) -> None:
        """Takes ops in, the nearest first, and then keeps the most that give the greatest saving."""
        best = (0, 0)
        pending = deque(self.orders)
        while pending:
            tensor = pending.popleft()
            writer = self.edges.producer.get(tensor)
            for op in (*([writer] if writer else []), *self.edges.consumers[tensor]):
                if op not in self.ops and admits(op) and (orders := self._orders_for(op, tensor)):
                    pending += (new for new in orders if new not in self.orders and not _is_identity(orders[new]))
                    self._add(op, orders)
                    best = max(best, (self.saving, len(self.ops)))
        self.saving, count = best
        self.ops = dict.fromkeys(list(self.ops)[:count])

    def _orders_for(self, op: Op, tensor: Tensor) -> dict[Tensor, Order] | None:
        orders = orders_around(op, tensor, self.orders[tensor])
        if orders is None or any(self.orders.get(port, order) != order for port, order in orders.items()):
            return None
        # A transpose is counted from one of its ends, so it must not have both in the region.
        beyond = (other for port in orders if port not in self.orders for other in self._across_transposes(port))
        return None if any(other in self.orders or other in orders for other in beyond) else orders

    def _across_transposes(self, tensor: Tensor) -> list[Tensor]:
        writer = self.edges.producer.get(tensor)
        before = [writer.input(0)] if writer and order_of(writer) else []
        return before + [op.output for op in self.edges.consumers[tensor] if order_of(op)]

    def _add(self, op: Op, orders: dict[Tensor, Order]) -> None:
        self.orders |= orders
        self.saving += sum(map(self._transposed_values, orders))
        self.ops[op] = None
        self.saving -= sum(map(self._transposed_values, orders))

    def _transposed_values(self, tensor: Tensor) -> int:
        """Those that the transposes to and from this tensor would move."""
        order = self.orders[tensor]
        writer = self.edges.producer.get(tensor)
        readers = self.edges.consumers[tensor]
        onward = [first for op in readers if (first := order_of(op))]
        twin = permuted_tensor(tensor, order, Builder(tensor.key))
        if writer in self.ops:
            moves = [(twin, _then(inverse(order), later)) for later in onward]
            moves += [(twin, inverse(order))] * self.is_needed_as_it_is(tensor)
        else:
            moves = [(tensor, later) for later in onward]
            is_read = any(op in self.ops for op in readers)
            if writer and (earlier := order_of(writer)):
                moves += [(writer.input(0), _then(earlier, order))] * is_read
                moves += [(writer.input(0), earlier)] * (self.is_needed_as_it_is(tensor) or bool(onward))
            else:
                moves += [(tensor, order)] * is_read
        return sum(tensor.size + _VALUES_PER_OP for source, move in moves if not is_reshape_of(source, move))

    def is_needed_as_it_is(self, tensor: Tensor) -> bool:
        """Whether it is an output, or is read by an op outside that is no transpose."""
        readers = self.edges.consumers[tensor]
        return tensor in self.edges.outputs or any(op not in self.ops and not order_of(op) for op in readers)


@rule("TRANSPOSE", scope="layout")
def move_transpose(op: Op, build: Rewrite) -> None:
    """Tries the ops after it and the ops before it. Failing both, it passes a function of its result alone."""
    order = order_of(op)
    if order is None or is_reshape_of(op.input(0), order):
        return
    for seed, seed_order in ((op.output, inverse(order)), (op.input(0), order)):
        region = _Region(build.edges, seed, seed_order)
        region.grow(lambda _: True)
        if region.saving > 0:
            _permute(region, op, build)
            return
    # That saves nothing, but it puts an activation beside its layer, where it can be fused or equalized.
    writer = build.edges.producer.get(op.input(0))
    if writer is None or not layer_of(writer):
        return
    after = _Region(build.edges, op.output, inverse(order))
    after.grow(lambda later: later.kind in ELEMENTWISE and all(tensor in after.orders for tensor in later.computed))
    if after.ops:
        _permute(after, op, build)


def _permute(region: _Region, matched: Op, build: Rewrite) -> None:
    """Transposes that this leaves with nothing to do are dropped by `needless_transpose`."""
    edges = build.edges
    ports = dict.fromkeys(port for op in region.ops for port in (*op.computed, *op.outputs) if port in region.orders)
    twins = {port: permuted_tensor(port, region.orders[port], build) for port in ports}
    successors = {matched: matched} | {op: permuted_op(op, region.orders, twins, build) for op in region.ops}

    def transpose(source: Tensor, order: Order, result: Tensor) -> Op:
        return new_op(build.key_after(result, "transpose"), "TRANSPOSE", [source, build.constant(order)], [result])

    for tensor, twin in twins.items():
        order = region.orders[tensor]
        writer = edges.producer.get(tensor)
        if writer and writer in region.ops:
            if region.is_needed_as_it_is(tensor):
                build.insert_after(writer, transpose(twin, inverse(order), tensor))
            for reader in edges.consumers[tensor]:
                if onward := order_of(reader):
                    successors[reader] = replace(reader, inputs=[twin, build.constant(_then(inverse(order), onward))])
        elif writer and (earlier := order_of(writer)):
            build.insert_after(writer, transpose(writer.input(0), _then(earlier, order), twin))
        else:
            build.insert_after(writer, transpose(tensor, order, twin))
    build.add(successors.pop(matched))
    for op, successor in successors.items():
        build.exchange(op, successor)
