"""What the recipe asks of each op."""

from collections import defaultdict
from dataclasses import dataclass, replace

from quantkit.errors import QuantkitError, listed, near_names
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import Model, Op, Tensor
from quantkit.recipe import INTEGER_SCHEMES, MIXED, Recipe, Rule
from quantkit.targets.catalog import target_of
from quantkit.targets.target import Target


@dataclass(frozen=True)
class OpRequest:
    """The recipe's settings for one op, after its rules."""

    precision: str
    weight_bits: int
    block_size: int | None
    per_tensor: bool
    target: Target
    ranges: str | None = None
    by_rule: frozenset[str] = frozenset()
    """The settings that a rule gave. The planner's own judgement does not override those."""


def requests_of(model: Model, recipe: Recipe) -> dict[Op, OpRequest]:
    """Apply the rules in order. A rule that matches no op, not even one that a pass removed, is an error."""
    precision = main_precision(recipe)
    default = OpRequest(precision, recipe.weight_bits, recipe.block_size, recipe.per_tensor, target_of(recipe))
    requests = dict.fromkeys(model.ops(), default)
    by_address = _ops_by_address(model) if recipe.rules else {}
    for rule in recipe.rules:
        candidates = requests if rule.at is None else by_address.get(rule.at, ())
        matched = [op for op in candidates if any(rule.matches(*identity) for identity in op.identities)]
        if not matched and not any(rule.matches(*identity) for identity in model.removed):
            raise QuantkitError(_no_match(rule, list(requests)))
        # One scale for the layer replaces any blocks that an earlier setting asked for.
        settings = {"block_size": None, **rule.settings} if rule.per_tensor else rule.settings
        for op in matched:
            requests[op] = replace(requests[op], **settings, by_rule=requests[op].by_rule | set(rule.settings))
    return requests


def _ops_by_address(model: Model) -> dict[str, set[Op]]:
    """A search writes a rule for each of hundreds of ops, so those must not each look at every op."""
    found = defaultdict(set)
    for op in model.ops():
        for _, _, address in op.identities:
            found[address].add(op)
    return found


def _no_match(rule: Rule, ops: list[Op]) -> str:
    selectors = {"op": [op.type for op in ops], "name": [op.name for op in ops], "at": [op.key for op in ops]}
    if rule.op is None:
        selectors["name"] += selectors["op"]  # --keep-float takes a mistyped type for a name.
    given = {field: pattern for field in selectors if (pattern := getattr(rule, field)) is not None}
    hints = [f"near {field} {pattern!r}: {_nearest(pattern, selectors[field])}" for field, pattern in given.items()]
    return f"A rule matches no op ({'; '.join(hints)}). Patterns match whole names; use * for the rest."


def _nearest(pattern: str, names: list[str]) -> str:
    """Real names are long paths, so one that holds the pattern is nearer than one of the same length."""
    holding = [name for name in dict.fromkeys(names) if pattern.strip("*").lower() in name.lower()]
    return listed(holding, 3) if holding else near_names(pattern, names)


def main_precision(recipe: Recipe) -> str:
    """The precision that every op starts with."""
    return "int8" if recipe.scheme == MIXED else recipe.scheme


def forbids_float(recipe: Recipe) -> bool:
    """Whether an op that would stay float is an error."""
    return recipe.integer_only or recipe.scheme == MIXED


def insists_on_integers(recipe: Recipe) -> bool:
    """Whether every op that can run in integers must."""
    return forbids_float(recipe) or target_of(recipe).prefers_integers


def quantizes_activations(recipe: Recipe) -> bool:
    precisions = (main_precision(recipe), *(rule.precision for rule in recipe.rules))
    return any(precision in INTEGER_SCHEMES for precision in precisions)


def needs_ranges(recipe: Recipe) -> bool:
    """Whether any tensor gets a fixed scale."""
    return quantizes_activations(recipe) or recipe.cache is not None


def is_as_asked(recipe: Recipe, weights: Tensor) -> bool:
    """Whether weights that came quantized have as few bits as any setting asks for, and the scales that it names."""
    table = weights.quantization
    assert table is not None
    settings: tuple[Recipe | Rule, ...] = (recipe, *recipe.rules)
    asked_bits = min(item.weight_bits or 8 for item in settings)
    block_size = getattr(table.details, "blockSize", None)
    if asked_bits < PACKED_BITS.get(weights.dtype, 8) or any(
        item.block_size not in (None, 0, block_size) for item in settings
    ):
        return False
    has_one_scale = block_size is None and len(set(table.scales.tolist())) == 1
    return has_one_scale or not any(item.per_tensor for item in settings)


def clips_ranges(recipe: Recipe) -> bool:
    """Whether it names a way to choose ranges that needs histograms."""
    return bool({recipe.ranges, *(rule.ranges for rule in recipe.rules)} - {"minmax", None})


def io_type(recipe: Recipe) -> str:
    """The type that the model's float inputs and outputs get: float, int8, uint8 or int16."""
    precision = main_precision(recipe)
    integer = target_of(recipe).prefers_integers and precision in INTEGER_SCHEMES
    return recipe.io or (precision if integer else "float")
