"""What is particular to a language model's plan: the types of its buffers, and the ops that must be wide."""

from collections.abc import Iterator

import numpy as np

from quantkit.calibration.statistics import Observed
from quantkit.graph.model import EMBEDDER, PER_LAYER_EMBEDDER, Tensor
from quantkit.graph.traversal import closure
from quantkit.kernels.affine import step_count
from quantkit.plan.decisions import Decision, Situation
from quantkit.plan.nodes import Network, Node
from quantkit.plan.reasons import Reason, because
from quantkit.plan.requests import insists_on_integers, main_precision
from quantkit.recipe import INTEGER_SCHEMES, Recipe

# Under the mixed scheme, a dense layer is int8 if its input and its output keep this much of a typical value.
_MIN_INT8_DB = 30.0
# The share of a normal distribution that lies within one standard deviation.
_TYPICAL_SHARE = 0.68


def buffer_types(network: Network, recipe: Recipe) -> dict[Tensor, str]:
    """The integer type of each port that gets one.

    LiteRT-LM needs float embeddings everywhere, and float logits on a CPU. An auxiliary part is for an NPU.
    """
    types = {"cache": recipe.cache}
    if main_precision(recipe) in INTEGER_SCHEMES:
        is_for_npu = any(buffer.kind == "passed" for buffer in network.buffers.values())
        types = {
            "cache": recipe.cache or "int16",
            "passed": "int16",
            "state": "int16" if insists_on_integers(recipe) else None,
            "logits": "int16" if is_for_npu else None,
        }
    return {port: dtype for port, buffer in network.buffers.items() if (dtype := types.get(buffer.kind))}


def cache_updates(network: Network, recipe: Recipe) -> dict[Node, str]:
    """The ops that write an entry into an integer cache. In that type they leave the rest of it as it is."""
    updates = (node for node in network.nodes if node.op.kind == "DYNAMIC_UPDATE_SLICE")
    types = buffer_types(network, recipe)
    return {node: types[node.op.output] for node in updates if node.op.output in types}


def embeddings_and_positions(situation: Situation) -> Iterator[Decision]:
    """They are a trifle of the arithmetic, and the runtime looks embeddings up on the CPU in any case."""
    network = situation.network
    if not network.buffers:
        return
    embedders = {
        op for graph, part in network.parts.items() if part in (EMBEDDER, PER_LAYER_EMBEDDER) for op in graph.ops
    }
    tables = [node for node in network.nodes if node.layer and node.layer.is_lookup]
    embedding = [node for node in network.nodes if node in tables or node.op in embedders]
    yield Decision(embedding, "float", because(Reason.EMBEDDINGS))
    readers = (reader for port in network.buffers if port in network.inputs for reader in network.readers[port])
    from_tokens = closure([*tables, *readers, *(node for node in network.nodes if node.layer)], network.after)
    yield Decision([node for node in network.nodes if node not in from_tokens], "float", because(Reason.POSITIONS))


def decoding_half(situation: Situation) -> Iterator[Decision]:
    """It reads every weight for each token, so dynamic layers are as quick as int8 ones, and keep far more."""
    if not situation.insists and "float" in situation.target.precisions:
        narrow = [node for node, dtype in situation.dtypes.items() if dtype == "int8"]
        own = [node for node in narrow if node.op in situation.network.decoding]
        yield Decision(own, "float", because(Reason.DECODING_HALF))


def half_ports(situation: Situation) -> Iterator[Decision]:
    network = situation.network
    if not network.buffers:
        return
    halves = {port for port in network.inputs | network.outputs if port.dtype == "float16"}
    casts = (node for node in network.nodes if node.op.kind == "CAST")
    ends = [node for node in casts if not halves.isdisjoint([node.op.input(0), node.op.output])]
    yield Decision(ends, "float", because(Reason.HALF_PORT))


def masked_softmax(situation: Situation) -> Iterator[Decision]:
    """LiteRT's int16 kernel counts a score as at most 10 below the best, so 4,096 hidden places take up to 18%."""
    network = situation.network
    if network.buffers and situation.target.accelerated is None:
        softmaxes = [node for node in network.nodes if node.op.kind == "SOFTMAX"]
        yield Decision(softmaxes, "float", because(Reason.MASKED_SOFTMAX))


def loud_activations(situation: Situation) -> Iterator[Decision]:
    """A few tokens of a decoder are hundreds of times larger than the rest, so int8 is for the exceptions."""
    network = situation.network
    if not (network.buffers or network.decoding) or not situation.mixes:
        return

    def is_table(node: Node) -> bool:
        """A lookup gives its table's type, which in 16 bits would double the file."""
        return node.layer is not None and node.layer.is_lookup

    def suits_int8(node: Node) -> bool:
        found = [situation.observed.get(tensor.key) for tensor in (*node.activations, *node.writes)]
        is_inner_layer = node.multiplies and network.outputs.isdisjoint(node.writes)
        return is_inner_layer and all(seen and _int8_db(seen) >= _MIN_INT8_DB for seen in found)

    own = (node for node in situation.dtypes if network.buffers or (node.op in network.decoding and not is_table(node)))
    loud = [node for node in own if situation.dtypes[node] == "int8" and not suits_int8(node)]
    yield Decision(loud, "int16", because(Reason.LOUD_ACTIVATIONS))


def _int8_db(seen: Observed) -> float:
    """A typical value against the rounding noise. Unlike the mean square, it overlooks the few huge ones."""
    values, counts = seen.histogram.finite_values()
    if not counts.size or not seen.range.span:
        return 0.0
    order = np.argsort(np.abs(values))
    typical = np.abs(values)[order][np.searchsorted(np.cumsum(counts[order]), _TYPICAL_SHARE * counts.sum())]
    noise = seen.range.span / step_count("int8") / np.sqrt(12)
    return float(20 * np.log10(max(typical / noise, 1.0)))
