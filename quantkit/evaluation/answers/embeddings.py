"""Embeddings, which are judged by their direction and by whether their nearest neighbours stay."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from quantkit.evaluation.answers.outputs import FloatOutputs, paired_rows, rows_of
from quantkit.evaluation.measures import SQNR, Answer, Calls, Gauge, Tally, percent_kept, share_of_events
from quantkit.kernels import Array
from quantkit.kernels.ranking import cosines, directions, highest, overlap

# Noise that is independent of the vector lowers the cosine by half of its noise ratio.
COSINE = Gauge(name="cosine", title="Cosine", damaged=SQNR.damaged / 2, shown=lambda loss: 1 - loss)
NEIGHBOURS = share_of_events(name="neighbours", title="Nearest neighbours kept", damaged=0.25, shown=percent_kept)
_NEIGHBOURS = 3
# Among fewer samples, the nearest would be the same by chance. More would only take time.
_MIN_GALLERY = 4 * _NEIGHBOURS
_MAX_GALLERY = 128
_SAME_VECTOR = 1 - 1e-9
_LENGTH_TOLERANCE = 0.01
# Narrower vectors are more often the targets of a regression, or logits.
_MIN_WIDTH = 32
# In a waveform or a spectrum, neighbouring values move together. An embedding's columns have no order.
_MAX_LIKENESS_OF_NEIGHBOURS = 0.3


def find_embeddings(outputs: FloatOutputs) -> Iterator[Answer]:
    for place in outputs.free():
        shape = outputs.values(place)[0].shape
        width = outputs.flat_width(place) or (shape[-1] if outputs.is_told else 0)
        if width < 2 or any(value.size % width for value in outputs.values(place)):
            continue
        rows = rows_of(outputs.values(place), width)
        rows = rows[np.isfinite(rows).all(axis=1)]
        is_certain = outputs.is_told or outputs.is_named(place, "embed") or _have_length_one(rows)
        if is_certain or _may_be_embeddings(outputs, rows):
            gallery = np.unique(directions(rows[:_MAX_GALLERY]), axis=0)
            gauges = [COSINE, NEIGHBOURS] if len(gallery) > _MIN_GALLERY else [COSINE]
            # The cosine is blind to a vector's length. Where that may matter, the SQNR counts too.
            yield outputs.take(
                "embedding", [place], gauges, partial(_tally, place, gallery), None if is_certain else ()
            )


def _have_length_one(rows: Array) -> bool:
    return bool(len(rows) and np.abs(np.linalg.norm(rows, axis=1) - 1).max() < _LENGTH_TOLERANCE)


def _may_be_embeddings(outputs: FloatOutputs, rows: Array) -> bool:
    width = rows.shape[1]
    if len(rows) < 2 or width < _MIN_WIDTH or (rows.min() >= 0 and rows.max() <= 1):
        return False
    if any(width in port.shape[1:] and np.prod(port.shape[1:]) == width for port in outputs.entry.inputs):
        return False
    centred = rows.astype(np.float64) - rows.mean(axis=0)
    return bool(abs((centred[:, 1:] * centred[:, :-1]).sum()) < _MAX_LIKENESS_OF_NEIGHBOURS * np.square(centred).sum())


def _tally(place: int, gallery: Array, expected: Calls, actual: Calls) -> Tally:
    """Neighbours are looked up among the float model's embeddings of the first samples."""
    wanted, got = paired_rows(place, gallery.shape[1], expected, actual)
    turned = (float((1 - cosines(wanted, got)).sum()), len(wanted))
    if len(gallery) <= _MIN_GALLERY:
        return (turned,)
    # BLAS would give other bits with another number of threads.
    before, after = (np.einsum("ij,kj->ik", directions(rows), gallery) for rows in (wanted, got))
    is_itself = before > _SAME_VECTOR
    kept = overlap(*(highest(np.where(is_itself, -1, likeness), _NEIGHBOURS) for likeness in (before, after)))
    return turned, (float((1 - kept).sum()), len(wanted))
