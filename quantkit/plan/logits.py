"""The tensors whose highest values decide an answer. Those values are rare, and the last that should be clipped."""

from collections.abc import Iterable, Mapping, Sequence

from quantkit.graph.model import Tensor
from quantkit.graph.traversal import closure
from quantkit.kernels.affine import Range
from quantkit.ops.table import TABLE, moves_values
from quantkit.plan.nodes import Network, Node

_RANKING_OPS = ("SOFTMAX", "LOG_SOFTMAX", "ARG_MAX", "TOPK_V2")
_CERTAIN_LOGIT = TABLE["LOGISTIC"].visible["int8"].high
# A score of 0.9. One that stays under it, and is often under 0.1, is of something rare that the samples lack.
_LIKELY_LOGIT = 2.2
# Room for a certain score may otherwise add this share to the span, which costs 2 dB of that tensor's rounding.
_MAX_ROOM = 0.25


def ranked_tensors(network: Network) -> set[Tensor]:
    """They go to an op that ranks them, or become scores of which the application keeps the highest."""
    rankers = [node for node in network.nodes if node.op.kind in _RANKING_OPS]
    return _read_by(network, [*rankers, *score_sigmoids(network)])


def logits_of_scores(network: Network, dtypes: Mapping[Node, str]) -> dict[Tensor, bool]:
    """Each with whether its sigmoid is wider than int8."""
    sigmoids = score_sigmoids(network)
    wide = _read_by(network, [node for node in sigmoids if dtypes.get(node) != "int8"])
    return {tensor: tensor in wide for tensor in _read_by(network, sigmoids)}


def with_room_for_certainty(logits: Range, has_wide_sigmoid: bool) -> Range:
    """A head that saw no clear positive in the samples must still be able to report one.

    Before an int8 sigmoid, all of a detector's heads share one range. Before a wider one, each has its own.
    """
    if _lacks_positives(logits):
        return Range(logits.low, _CERTAIN_LOGIT)
    reach = min(logits.high + _MAX_ROOM * (logits.high - logits.low), _CERTAIN_LOGIT)
    return Range(logits.low, max(logits.high, reach)) if has_wide_sigmoid else logits


def _lacks_positives(logits: Range) -> bool:
    return logits.high < _LIKELY_LOGIT and (logits.high < 0 or logits.low < -_LIKELY_LOGIT)


def scores_without_positives(network: Network, ranges: Mapping[str, Range]) -> set[Tensor]:
    """The results of such logits, and their copies on the way to the outputs. They too need room for a positive."""

    def copies(tensor: Tensor) -> list[Tensor]:
        return [copy for reader in network.readers[tensor] if moves_values(reader.op.kind) for copy in reader.writes]

    logits = ((node.op, ranges.get(node.op.input(0).key)) for node in score_sigmoids(network))
    return closure((op.output for op, values in logits if values and _lacks_positives(values)), copies)


def score_sigmoids(network: Network) -> list[Node]:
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
