"""Metadata entries that refer to tensors or ops by index, and so are wrong in any rewritten copy of a model."""

import numpy as np

from quantkit.errors import Kind, Notice
from quantkit.graph.model import Model

OFFLINE_PLAN = "OfflineMemoryAllocation"
# Each entry's name, with what its loss means. Runtimes trust these entries, so a stale one is worse than none.
_HOLDING_INDICES = {
    OFFLINE_PLAN: "Micro now plans its arena itself, unless --max-ram needs a new plan",
    "model_control_dependencies": "runtimes now keep ops with side effects in the file's order",
}


def portable_metadata(model: Model) -> list[tuple[str, bytes]]:
    """The entries that still hold after tensors and ops are renumbered."""
    return [(name, content) for name, content in model.metadata if name not in _HOLDING_INDICES]


def offline_plan(model: Model) -> list[tuple[str, bytes]]:
    """The entry for the model's arena offsets, if it has any. Micro places a tensor whose offset is -1 itself."""
    if not model.arena_offsets:
        return []
    offsets = [model.arena_offsets.get(tensor, -1) for subgraph in model.subgraphs for tensor in subgraph.tensors()]
    # The format's version, and two counts: Micro reads only that of the tensors.
    return [(OFFLINE_PLAN, np.array([0, len(model.subgraphs), len(offsets), *offsets], "<i4").tobytes())]


def dropped_metadata_notices(model: Model) -> list[Notice]:
    """A warning for each entry that `portable_metadata` leaves out."""
    names = dict.fromkeys(name for name, _ in model.metadata if name in _HOLDING_INDICES)
    return [
        Notice(
            Kind.INTERFACE,
            f"The metadata {name} was dropped, because its indices refer to the float model: {_HOLDING_INDICES[name]}.",
        )
        for name in names
    ]
