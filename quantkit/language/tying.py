"""Ops that share one weight: they are to be treated alike, and a rule that unties them has a cost."""

from collections import defaultdict
from collections.abc import Collection, Hashable

from quantkit.analysis.sharing import weight_readers
from quantkit.errors import Kind, Notice, listed
from quantkit.graph.model import Model, Op
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.plan import Choice, Plan


def tunable_layers(model: Model, measured: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each weight, one layer among the measured ops, with the addresses of all that weight's readers.

    A search measures and counts that one layer, and raises all the readers together. Layers of one shape are listed
    side by side, since neighbours in this order are measured together when there are too few runs for one each.
    """
    readers = weight_readers(model)
    # Of a tied table's readers, the last is the head.
    own = {ops[0]: op for op, ops in readers.items() if op.key in measured}
    found = [(layer, tuple(op.key for op in readers[layer.op])) for layer in filter(None, map(layer_of, own.values()))]
    found.sort(key=lambda pair: pair[0].weights.shape)
    return {layer.op.key: addresses for layer, addresses in found}


def untied_warnings(model: Model, plan: Plan) -> list[Notice]:
    """`model` is the float one. Signatures share their weights, and a decoder's head often shares its table."""
    copies: dict[Op, dict[Hashable, Layer]] = defaultdict(dict)
    for op, readers in weight_readers(model).items():
        if (layer := layer_of(op)) and (choice := plan.choices.get(op.key)):
            copies[readers[0]].setdefault(choice.weights or choice.precision, layer)
    untied = [list(forms.values()) for forms in copies.values() if len(forms) > 1]
    if not untied:
        return []
    extra = 0
    for layers in untied:
        sizes = [layer.weights.size * _bits(plan.choices[layer.op.key]) // 8 for layer in layers]
        extra += sum(sizes) - max(sizes)
    names = listed((" and ".join(f"{one.op.type} at {one.op.key}" for one in layers) for layers in untied), 2)
    text = (
        f"Ops that share their weights got different forms: {names}. The further copies add {extra:,} bytes. "
        "Give the same rule to every op that reads a weight, and it is stored once."
    )
    return [Notice(Kind.SETTINGS, text)]


def _bits(choice: Choice) -> int:
    if choice.weights:
        return choice.weights.bits
    return 16 if choice.precision == "float16" else 32
