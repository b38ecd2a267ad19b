"""The tensors whose highest values decide an answer. Those values are rare, and the last that should be clipped."""

from collections.abc import Iterable, Mapping, Sequence

from quantkit.graph.model import Tensor
from quantkit.graph.traversal import closure
from quantkit.kernels.affine import Range
from quantkit.ops.table import TABLE, moves_values
from quantkit.plan.nodes import Network, Node

_RANKING_OPS = ("SOFTMAX", "LOG_SOFTMAX", "ARG_MAX", "TOPK_V2")
_CERTAIN_LOGIT = TABLE["LOGISTIC"].visible["int8"].high
# Room for a certain score may add this share to the span, which costs 2 dB of that tensor's rounding.
_MAX_ROOM = 0.25


def ranked_tensors(network: Network) -> set[Tensor]:
    """They go to an op that ranks them, or become scores of which the application keeps the highest."""
    rankers = [node for node in network.nodes if node.op.kind in _RANKING_OPS]
    return _read_by(network, [*rankers, *_score_sigmoids(network)])


def logits_of_wide_scores(network: Network, dtypes: Mapping[Node, str]) -> set[Tensor]:
    """Before an int8 sigmoid, all of a detector's heads share one range. Before a wider one, each has its own."""
    return _read_by(network, [node for node in _score_sigmoids(network) if dtypes.get(node) != "int8"])


def with_room_for_certainty(logits: Range) -> Range:
    """A head that saw no clear object in the samples must still be able to report one."""
    reach = min(logits.high + _MAX_ROOM * (logits.high - logits.low), _CERTAIN_LOGIT)
    return Range(logits.low, max(logits.high, reach))


def _score_sigmoids(network: Network) -> list[Node]:
    answers = _sources(network, network.outputs)
    return [node for node in network.nodes if node.op.kind == "LOGISTIC" and node.op.output in answers]


def _read_by(network: Network, nodes: Iterable[Node]) -> set[Tensor]:
    return _sources(network, (tensor for node in nodes for tensor in node.activations))


def _sources(network: Network, tensors: Iterable[Tensor]) -> set[Tensor]:
    return closure(tensors, lambda tensor: _same_values(network.writer.get(tensor)))


def _same_values(writer: Node | None) -> Sequence[Tensor]:
    """What it reads, if it only moves those values or multiplies them by positive gains."""
    if writer is None:
        return ()
    constants = [read.tensor.values for read in writer.reads if read.tensor.data is not None]
    is_gain = writer.op.kind == "MUL" and len(constants) == 1 and bool((constants[0] > 0).all())
    return writer.activations if is_gain or moves_values(writer.op.kind) else ()
