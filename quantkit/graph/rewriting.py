"""Rewrite rules, and the driver that applies them.

A rule looks at one op, and at its neighbours if it needs to. It builds the ops that take its place, or builds nothing:

    @rule("NEG", when=on_floats)
    def negation(op: Op, build: Rewrite) -> None:
        build.op("MUL", [op.input(0), -1.0], op.outputs)

The new ops write the old op's output tensors, so no reader changes. A rule never edits an op of the graph. The driver
puts the new ops where the old one was, passes on its key, records provenance, prunes what is left unread, and logs.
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
        self.origins: dict[Op, Op] = {}
        self._op = op

    def add(self, *ops: Op, standing_for: Op | None = None) -> None:
        """Add ops that were made elsewhere. A new op stands for all the replaced ops, unless one is named here."""
        self.ops += ops
        if standing_for:
            self.origins |= dict.fromkeys(ops, standing_for)

    def changed(self, **fields: Any) -> None:
        """Add a copy of the matched op, with these fields changed."""
        self.add(replace(self._op, **fields))

    def remove(self, *ops: Op) -> None:
        """Replace these neighbours too. Naming the matched op itself removes it even if nothing is built."""
        self.replaced += ops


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
                pending += reversed(parts)
            else:
                done += parts
        self._subgraph.ops = [op for op in done if op not in self._gone]
        return self.counts.total() > before

    def _rewrite(self, op: Op) -> list[Op] | None:
        """The ops that replace it, or None if it stays."""
        for each in self._rules.get(op.type, ()):
            if not each.when(op):
                continue
            prefix = f"{op.key}/{each.scope}" if each.scope else op.key
            build = Rewrite(op, prefix, self._edges, self._keys, self._shared)
            each.function(op, build)
            if (build.ops or build.replaced) and each.accepts(op, build.ops):
                return self._splice(each, op, build)
        return None

    def _splice(self, applied: RewriteRule, op: Op, build: Rewrite) -> list[Op]:
        self.counts[applied.name] += 1
        if self.counts.total() > self._max_rewrites:
            raise RuntimeError(f"The rule {applied.name} keeps rewriting {op.type} {op.name}.")
        replaced = list(dict.fromkeys([op, *build.replaced]))
        parts = [_standing_for(part, replaced, build.origins.get(part)) for part in build.ops]
        _pass_on_key(op, parts)
        for old in replaced:
            self._remove(old)
        for part in parts:
            self._edges.add(part)
        self._keys |= _keys_of(parts)
        self._prune([tensor for old in replaced for tensor in old.operands])
        _log.debug("%s %s becomes %s", op.type, op.name, ", ".join(part.type for part in parts) or "nothing")
        return parts

    def _remove(self, op: Op) -> None:
        self._edges.remove(op)
        self._gone.add(op)

    def _prune(self, tensors: list[Tensor]) -> None:
        """Remove the writers of those tensors that nothing reads any more, and then their writers."""
        while tensors:
            writer = self._edges.producer.get(tensors.pop())
            if writer is None or _has_side_effects(writer):
                continue
            if not any(self._edges.consumers[result] or result in self._edges.outputs for result in writer.outputs):
                self._remove(writer)
                tensors += writer.operands


def _standing_for(part: Op, replaced: list[Op], origin: Op | None) -> Op:
    """A copy that answers to the replaced ops' identities, so that a recipe's rule for one of them applies to it."""
    identities = (identity for old in ([origin] if origin else replaced) for identity in old.identities)
    return replace(part, formerly=tuple(dict.fromkeys(identities)))


def _pass_on_key(op: Op, parts: list[Op]) -> None:
    """Plans and results list an op by its key. Unless the rule chose, the first part of its kind or the last has it."""
    if parts and all(part.key != op.key for part in parts):
        next((part for part in parts if part.kind == op.kind), parts[-1]).key = op.key


def _keys_of(ops: list[Op]) -> set[str]:
    return {op.key for op in ops} | {tensor.key for op in ops for tensor in (*op.operands, *op.outputs)}


def _has_side_effects(op: Op) -> bool:
    return op.kind == "CUSTOM" or bool(op.subgraphs) or any(tensor.is_variable for tensor in op.operands)
