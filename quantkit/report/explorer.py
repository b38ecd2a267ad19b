"""Per-layer errors as node data for Model Explorer."""

from collections import Counter
from typing import Any

from quantkit.graph.model import Model
from quantkit.kernels.measures import DECIBEL_LIMIT
from quantkit.results.diagnosis import Diagnosis

# Each colour holds up to its number of decibels.
_COLOURS = {15: "#d6403a", 25: "#f29b4b", 35: "#f7e08b", DECIBEL_LIMIT: "#bfe3c6"}


def overlay(diagnosis: Diagnosis, source: Model) -> dict[str, Any]:
    """The SQNR of each op's own error, by graph. Where no layer's is known, that of the error so far."""
    own = any(layer.own_sqnr_db is not None for layer in diagnosis.layers)
    worst: dict[str, float] = {}
    for layer in diagnosis.layers:
        if (value := layer.own_sqnr_db if own else layer.sqnr_db) is not None:
            worst |= {at: min(value, worst.get(at, value)) for at in layer._addresses}
    thresholds = [{"value": limit, "bgColor": colour} for limit, colour in _COLOURS.items()]
    graphs = {}
    for graph, graph_id in zip(source.subgraphs, _graph_ids(source), strict=True):
        names = Counter(tensor.name for tensor in graph.tensors())
        results = {}
        for index, op in enumerate(graph.ops):
            if op.key in worst:
                # A tensor's name finds the op in the quantized file too. An index is for when there is no usable name.
                name = op.outputs[0].name if op.outputs else ""
                usable = name and names[name] == 1 and not name.isdecimal()
                results[name if usable else str(index)] = {"value": round(worst[op.key], 1)}
        if results:
            graphs[graph_id] = {"results": results, "thresholds": thresholds}
    return graphs


def _graph_ids(source: Model) -> list[str]:
    signatures = {signature.subgraph: signature.name for signature in source.signatures}
    return [
        graph.name or signatures.get(graph) or (f"subgraph_{number}" if number else "main")
        for number, graph in enumerate(source.subgraphs)
    ]
