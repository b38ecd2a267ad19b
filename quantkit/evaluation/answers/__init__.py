"""Recognizes what a model's outputs are for, from its graph, its metadata and the float model's answers."""

import logging
from collections.abc import Callable, Iterable, Sequence

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.answers.classes import find_classes, find_tokens
from quantkit.evaluation.answers.detections import find_detections
from quantkit.evaluation.answers.embeddings import find_embeddings
from quantkit.evaluation.answers.key_points import find_key_points
from quantkit.evaluation.answers.outputs import FloatOutputs
from quantkit.evaluation.answers.rankings import find_rankings
from quantkit.evaluation.answers.segmentation import find_masks
from quantkit.evaluation.answers.spelled import TRANSCRIPT, find_transcripts
from quantkit.evaluation.measures import Answer

_log = logging.getLogger(__name__)

# Each takes the outputs that those before it have left. What none takes is a plain signal.
_FINDERS: dict[str, Callable[[FloatOutputs], Iterable[Answer]]] = {
    "detections": find_detections,
    "ranking": find_rankings,
    "masks": find_masks,
    "keypoints": find_key_points,
    "classes": find_classes,
    "tokens": find_tokens,
    TRANSCRIPT: find_transcripts,
    "embedding": find_embeddings,
}


def find_answers(entries: Sequence[FloatOutputs], task: str | None) -> list[Answer]:
    """With the user's `task`, only that one is looked for, in every output whose shape allows it."""
    found = []
    for outputs in entries:
        for name, find in _FINDERS.items():
            if task in (None, name):
                found += list(find(outputs))
    if task in _FINDERS and not found:
        shapes = listed(str(list(value.shape)) for outputs in entries for value in outputs.calls[0])
        raise QuantkitError(
            f"No output of this model fits --task {task}, on these samples. Their shapes are {shapes}. Leave --task "
            "out, or give `--task signal`, which fits any."
        )
    for answer in found:
        _log.info("%s is judged as %s.", answer.output, answer.task)
    return found
