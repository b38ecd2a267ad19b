"""Ops and layers, grouped and cut down to what a person can read."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.errors import listed
from quantkit.results.budgets import Budgets, Saving
from quantkit.results.diagnosis import Diagnosis, LayerError, Sensitivity
from quantkit.results.model import OpInfo, Rescue
from quantkit.targets.deployment import CpuOp

MAX_ROWS = 1000
_MAX_SENSITIVE = 6
RESCUE_HEADERS = ("From", "Ops", "Raised to", "Gain (dB)", "Bytes", "Time")


@dataclass(frozen=True)
class OpGroup:
    """Ops that have one precision for one reason."""

    precision: str
    weight_bits: int | None
    reason: str
    ops: list[OpInfo]


@dataclass(frozen=True)
class Suspect:
    """A layer that may be to blame, with its number in the plot. Either measurement may be missing."""

    sensitivity: Sensitivity | None
    layer: LayerError | None
    number: int | None


def op_groups(ops: Sequence[OpInfo]) -> list[OpGroup]:
    """The ops that are as asked come first."""
    groups: dict[tuple[str, int | None, str], list[OpInfo]] = defaultdict(list)
    for op in ops:
        groups[op.precision, op.weight_bits if op.weight_bits in (2, 3, 4) else None, op.reason].append(op)
    found = [OpGroup(*key, members) for key, members in groups.items()]
    return sorted(found, key=lambda group: (bool(group.reason), -len(group.ops)))


def rescue_rows(rescue: Rescue) -> list[tuple[str, ...]]:
    return [
        (
            region.name,
            str(len(region.at)),
            listed(region.precisions),
            f"{region.gain_db:+.1f}",
            f"{region.added_bytes:+,}",
            f"{region.added_time:+.0f}%",
        )
        for region in rescue.regions
    ]


def kinds(ops: Sequence[OpInfo | CpuOp]) -> str:
    """How many there are of each type, the commonest first."""
    return listed((f"{count} {kind}" for kind, count in Counter(op.type for op in ops).most_common()), 20)


def runs(ops: Sequence[OpInfo]) -> list[list[OpInfo]]:
    """Stretches of ops with one precision."""
    return [list(run) for _, run in itertools.groupby(ops, lambda op: op.precision)]


def own_error(layer: LayerError) -> tuple[bool, float]:
    """Sorts the layers that add the most error first."""
    return (True, layer.sqnr_db) if layer.own_sqnr_db is None else (False, layer.own_sqnr_db)


def listed_layers(layers: Sequence[LayerError]) -> dict[int, LayerError]:
    """By their number from 1. Of very many, only the worst."""
    worst_first = sorted(enumerate(layers, 1), key=lambda item: own_error(item[1]))
    return dict(sorted(worst_first[:MAX_ROWS]))


def suspects(diagnosis: Diagnosis) -> list[Suspect]:
    """The most sensitive groups; without sensitivities, the layers that add the most error."""
    numbered = list(enumerate(diagnosis.layers, 1))
    if not diagnosis.sensitivities:
        worst = sorted(numbered, key=lambda item: own_error(item[1]))[:_MAX_SENSITIVE]
        return [Suspect(None, layer, number) for number, layer in worst]
    found = []
    for group in diagnosis.sensitivities[:_MAX_SENSITIVE]:
        named = [(n, layer) for n, layer in numbered if (layer.type, layer.name) == (group.type, group.name)]
        number, layer = max(named, key=lambda item: item[1].at in group.at, default=(None, None))
        found.append(Suspect(group, layer, number))
    return found


SAVING_HEADERS = ("Step", "RAM saved", "Flash saved", "Cost", "")


def saving_rows(budgets: Budgets) -> list[tuple[str, ...]]:
    return [
        (
            step.step,
            f"{step.ram_bytes or 0:,}" * (step.ram_bytes is not None),
            f"{step.size_bytes:,}",
            _cost(step),
            step.detail,
        )
        for step in budgets.steps
    ]


def _cost(step: Saving) -> str:
    costs = [] if step.lost_db is None else [f"{step.lost_db:.1f} dB"]
    costs += [f"{step.added_work:+.1f}% work"] if step.added_work else []
    return listed(costs) or "none"


def budgets_sentence(budgets: Budgets) -> str:
    figures = (("RAM", budgets.ram_bytes or 0, budgets.max_ram), ("Size", budgets.size_bytes, budgets.max_size))
    return " ".join(
        f"{title}: {value:,} bytes, {'within' if value <= limit else 'OVER'} the budget of {limit:,}."
        for title, value, limit in figures
        if limit
    )
