"""Ops that share one weight: they are to be treated alike, and a rule that unties them has a cost."""

from collections import defaultdict
from collections.abc import Hashable

from quantkit.errors import listed
from quantkit.graph.constants import storage_key
from quantkit.graph.model import Model
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.plan import Choice, Plan


def tunable_layers(model: Model) -> dict[str, tuple[str, ...]]:
    """For a decoder with its window: one of the window's layers for each weight, and the addresses of all its readers.

    A search measures and counts that one layer, and raises all the readers together. Layers of one shape are listed
    side by side, since neighbours in this order are measured together when there are too few runs for one each.
    """
    window = set(model.subgraphs[0].ops)
    readers: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in filter(None, map(layer_of, model.ops())):
        readers[storage_key(layer.weights)].append(layer)
    found = []
    for layers in readers.values():
        own = [layer for layer in layers if layer.op in window]
        addresses = tuple(layer.op.key for layer in layers if layer.op not in window)
        if own:
            found.append((own[-1], addresses))  # Of a tied table's readers, the last is the head.
    found.sort(key=lambda pair: pair[0].weights.shape)
    return {layer.op.key: addresses for layer, addresses in found}


def untied_warnings(model: Model, plan: Plan) -> list[str]:
    """`model` is the float one. Signatures share their weights, and a decoder's head often shares its table."""
    copies: dict[Hashable, dict[Hashable, Layer]] = defaultdict(dict)
    for layer in filter(None, map(layer_of, model.ops())):
        if layer.weights.is_float and (choice := plan.choices.get(layer.op.key)):
            copies[storage_key(layer.weights)].setdefault(choice.weights or choice.precision, layer)
    untied = [list(forms.values()) for forms in copies.values() if len(forms) > 1]
    if not untied:
        return []
    extra = 0
    for layers in untied:
        sizes = [layer.weights.size * _bits(plan.choices[layer.op.key]) // 8 for layer in layers]
        extra += sum(sizes) - max(sizes)
    names = listed((" and ".join(f"{one.op.type} at {one.op.key}" for one in layers) for layers in untied), 2)
    return [
        f"Ops that share their weights got different forms: {names}. The further copies add {extra:,} bytes. "
        "Give the same rule to every op that reads a weight, and it is stored once."
    ]


def _bits(choice: Choice) -> int:
    if choice.weights:
        return choice.weights.bits
    return 16 if choice.precision == "float16" else 32
