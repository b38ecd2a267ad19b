"""Rewrite rules, and the driver that applies them.

A rule looks at one op, and at its neighbours if it needs to. It builds the ops that take its place, or builds nothing:

    @rule("NEG", when=on_floats)
    def negation(op: Op, build: Rewrite) -> None:
        build.op("MUL", [op.input(0), -1.0], op.outputs)

The new ops write the old op's output tensors, so no reader changes. A rule never edits an op of the graph. The driver
puts the new ops where the old one was, passes on its key, records provenance, prunes what is left unread, and logs.
An op that computes nothing new is given an alias in place of a replacement.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantkit.graph.build import Builder
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor

_log = logging.getLogger(__name__)

# Rules that undo each other would repeat for ever. Rules that simplify need only a few rewrites for each op.
_MAX_REWRITES_PER_OP = 100


class Rewrite(Builder):
    """What one rule makes of one op."""

    def __init__(self, op: Op, prefix: str, edges: Edges, taken: Container[str], shared: dict[Tensor, Tensor]) -> None:
        super().__init__(prefix, taken=taken)
        self.edges = edges
        """The subgraph as it is now, with every earlier rewrite."""
        self.shared = shared
        """Constants that earlier rewrites made, by the constant that each replaces, for ops that share weights."""
        self.replaced: list[Op] = []
        self.origins: dict[Op, Sequence[Op]] = {}
        """The ops that a new one stands for, if those are not all the replaced ones."""
        self.elsewhere: dict[Op, Sequence[Op]] = {}
        self.inserted: dict[Op | None, list[Op]] = defaultdict(list)
        self.aliases: dict[Tensor, Tensor] = {}
        self._op = op

    def add(self, *ops: Op, standing_for: Op | None = None) -> None:
        """Add ops that were made elsewhere. A new op stands for all the replaced ops, unless one is named here."""
        self.ops += ops
        if standing_for:
            self.origins |= dict.fromkeys(ops, (standing_for,))

    def changed(self, **fields: Any) -> None:
        """Add a copy of the matched op, with these fields changed."""
        self.add(replace(self._op, **fields))

    def remove(self, *ops: Op) -> None:
        """Replace these neighbours too. Naming the matched op itself removes it even if nothing is built."""
        self.replaced += ops

    def exchange(self, neighbour: Op, *ops: Op) -> None:
        """Put these ops where another one is. They stand for it alone."""
        self.elsewhere[neighbour] = ops

    def insert_after(self, neighbour: Op | None, op: Op) -> None:
        """Add an op right after another one or its successors. After None, it comes first in the subgraph."""
        self.inserted[neighbour].append(op)

    def can_alias(self, tensor: Tensor, same: Tensor) -> bool:
        """An output keeps its name, so the writer of the other tensor must be free to write it."""
        if (tensor.dtype, tensor.affine) != (same.dtype, same.affine) or tensor.is_variable or same.is_variable:
            return False
        outputs = self.edges.outputs
        is_written = same in self.edges.producer or any(same in op.outputs for op in self.new_ops)
        is_taken = same in outputs or any(other is same and one in outputs for one, other in self.aliases.items())
        return tensor not in outputs or (is_written and not is_taken)

    def alias(self, tensor: Tensor, same: Tensor) -> None:
        """Make one tensor of two that hold the same values. The writer of the first must be among the replaced ops."""
        self.aliases[tensor] = same

    def pass_through(self, source: Tensor) -> None:
        """Drop the matched op, whose result equals this tensor, unless the subgraph needs it to write an output."""
        if self.can_alias(self._op.output, source):
            self.alias(self._op.output, source)

    @property
    def new_ops(self) -> list[Op]:
        return [*self.ops, *(op for ops in (*self.elsewhere.values(), *self.inserted.values()) for op in ops)]


RuleFunction = Callable[[Op, Rewrite], None]


@dataclass(frozen=True)
class RewriteRule:
    name: str
    types: Collection[str]
    """The ops that it is offered: builtins, or custom ops by their names."""
    function: RuleFunction
    scope: str
    """New keys are the op's key, this and a number. Stored statistics and recipes hold them, so it must not change."""
    when: Callable[[Op], bool] = lambda op: True
    accepts: Callable[[Op, Sequence[Op]], bool] = lambda op, parts: True
    """May refuse the ops that were built, for instance because the target lacks one."""

    def where(self, condition: Callable[[Op], bool]) -> "RewriteRule":
        """The same rule, for only those of its ops that meet the condition."""
        return replace(self, when=lambda op: condition(op) and self.when(op))


def rule(*types: str, scope: str | None = None, **fields: Any) -> Callable[[RuleFunction], RewriteRule]:
    """Makes a rule of a function, whose name is the default scope. `fields` are the rule's other fields."""

    def decorate(function: RuleFunction) -> RewriteRule:
        name = function.__name__.lstrip("_")
        return RewriteRule(name, types, function, name if scope is None else scope, **fields)

    return decorate


def on_floats(op: Op) -> bool:
    return op.input(0).is_float and op.output.is_float


def on_integers(op: Op) -> bool:
    return op.output.affine is not None


def apply_rules(graph: Model | Subgraph, rules: Iterable[RewriteRule], *, repeat: bool = False) -> Counter[str]:
    """Offer each op, in order, to the rules, in order, until one rewrites it. Returns how often each rule did.

    With `repeat`, new ops are offered too, and the graph is gone through again until nothing changes.
    """
    by_type = defaultdict(list)
    for each in rules:
        for op_type in each.types:
            by_type[op_type].append(each)
    counts: Counter[str] = Counter()
    for subgraph in graph.subgraphs if isinstance(graph, Model) else [graph]:
        if any(op.type in by_type for op in subgraph.ops):
            driver = _Driver(subgraph, by_type)
            while driver.sweep(revisit=repeat) and repeat:
                pass
            counts += driver.counts
    for name, count in counts.items():
        _log.info("The rule %s rewrote %d op(s).", name, count)
    return counts


class _Driver:
    """Rewrites one subgraph in place, and keeps its edges and the set of its keys current."""

    def __init__(self, subgraph: Subgraph, rules: dict[str, list[RewriteRule]]) -> None:
        self.counts: Counter[str] = Counter()
        self._subgraph = subgraph
        self._rules = rules
        self._edges = Edges(subgraph)
        self._keys = _keys_of(subgraph.ops)
        self._shared: dict[Tensor, Tensor] = {}
        self._gone: set[Op] = set()
        self._following: dict[Op | None, list[Op]] = defaultdict(list)
        """New ops that go right after another, which may be gone by then."""
        self._max_rewrites = _MAX_REWRITES_PER_OP * len(subgraph.ops)

    def sweep(self, revisit: bool) -> bool:
        """Returns whether anything changed."""
        before = self.counts.total()
        pending = self._subgraph.ops[::-1]
        done = []
        while pending:
            op = pending.pop()
            parts = None if op in self._gone or not op.outputs else self._rewrite(op)
            if parts is None:
                done.append(op)
            elif revisit:
                pending += [op, *reversed(parts)]
            else:
                done += [*parts, op]
        self._subgraph.ops = self._in_order(done)
        return self.counts.total() > before

    def _in_order(self, ops: list[Op]) -> list[Op]:
        """Those that are left, and the new ones that go among them."""
        pending = [*self._following.pop(None, ()), *ops][::-1]
        found = []
        while pending:
            op = pending.pop()
            pending += reversed(self._following.pop(op, ()))
            if op not in self._gone:
                found.append(op)
        return found

    def _rewrite(self, op: Op) -> list[Op] | None:
        """The ops that replace it, or None if it stays."""
        for each in self._rules.get(op.type, ()):
            if not each.when(op):
                continue
            prefix = f"{op.key}/{each.scope}" if each.scope else op.key
            build = Rewrite(op, prefix, self._edges, self._keys, self._shared)
            each.function(op, build)
            if (build.new_ops or build.replaced or build.aliases) and each.accepts(op, build.new_ops):
                return self._splice(each, op, build)
        return None

    def _splice(self, applied: RewriteRule, op: Op, build: Rewrite) -> list[Op]:
        self.counts[applied.name] += 1
        if self.counts.total() > self._max_rewrites:
            raise RuntimeError(f"The rule {applied.name} keeps rewriting {op.type} {op.name}.")
        replaced = list(dict.fromkeys([op, *build.replaced]))
        parts = [_standing_for(part, build.origins.get(part, replaced)) for part in build.ops]
        _pass_on_key(op, [part for part in parts if op.identities[0] in part.formerly])
        exchanged = {old: [_standing_for(new, [old]) for new in ops] for old, ops in build.elsewhere.items()}
        inserted = {old: [_standing_for(new, [op]) for new in ops] for old, ops in build.inserted.items()}
        added = list(parts)
        for old, ops in (*inserted.items(), *exchanged.items()):
            self._following[old][:0] = ops
            added += ops
        removed = dict.fromkeys([*replaced, *exchanged])
        for old in removed:
            self._remove(old)
        for part in added:
            self._edges.add(part)
        self._keys |= _keys_of(added)
        self._merge(build.aliases)
        self._prune([tensor for old in (*removed, *added) for tensor in (*old.operands, *old.outputs)])
        _log.debug("%s %s becomes %s", op.type, op.name, ", ".join(part.type for part in parts) or "nothing")
        return parts

    def _merge(self, aliases: dict[Tensor, Tensor]) -> None:
        """Of each pair, the first goes, unless it is an output."""
        survivors: dict[Tensor, Tensor] = {}
        for tensor, same in aliases.items():
            same = survivors.get(same, same)
            old, new = (same, tensor) if tensor in self._edges.outputs else (tensor, same)
            survivors[old] = new
            if new.index is None:  # The file's own tensors have statistics of their own.
                new.part_of = (old.key, *new.part_of)
            writer = self._edges.producer.get(old)
            for op in [*self._edges.consumers[old], *([writer] if writer else [])]:
                self._edges.remove(op)
                if op is writer:  # Users know an op by its output's name.
                    op.formerly = op.identities
                op.inputs = [new if item is old else item for item in op.inputs]
                op.outputs = [new if item is old else item for item in op.outputs]
                self._edges.add(op)

    def _remove(self, op: Op) -> None:
        self._edges.remove(op)
        self._gone.add(op)

    def _prune(self, tensors: list[Tensor]) -> None:
        """Remove the writers of those tensors that nothing reads any more, and then their writers."""
        while tensors:
            writer = self._edges.producer.get(tensors.pop())
            if writer is None or has_side_effects(writer):
                continue
            if not any(self._edges.consumers[result] or result in self._edges.outputs for result in writer.outputs):
                self._remove(writer)
                tensors += writer.operands


def _standing_for(part: Op, replaced: Sequence[Op]) -> Op:
    """A copy that answers to the replaced ops' identities, so that a recipe's rule for one of them applies to it."""
    identities = (identity for old in replaced for identity in old.identities)
    return replace(part, formerly=tuple(dict.fromkeys(identities)))


def _pass_on_key(op: Op, parts: list[Op]) -> None:
    """Plans and results list an op by its key. Unless the rule chose, the first part of its kind or the last has it."""
    if parts and all(part.key != op.key for part in parts):
        next((part for part in parts if part.kind == op.kind), parts[-1]).key = op.key


def _keys_of(ops: list[Op]) -> set[str]:
    return {op.key for op in ops} | {tensor.key for op in ops for tensor in (*op.operands, *op.outputs)}


def has_side_effects(op: Op) -> bool:
    return op.kind == "CUSTOM" or bool(op.subgraphs) or any(tensor.is_variable for tensor in op.operands)
