"""Texts that are spelled frame by frame (CTC), where a blank and repeats let one text have many alignments."""

import numpy as np

from quantkit.kernels import Array

_TINY = float(np.finfo(np.float64).tiny)


def collapsed(path: Array, blank: int) -> Array:
    """The text that one class for each frame spells."""
    classes = path[np.diff(path, prepend=-1) != 0]
    return classes[classes != blank]


def drawn_texts(probabilities: Array, blank: int, count: int) -> list[Array]:
    """Texts as likely as [frame, class] makes them. The same probabilities give the same ones."""
    sums = probabilities.cumsum(axis=1, dtype=np.float64)
    marks = np.random.default_rng(0).random((count, len(sums), 1)) * sums[:, -1:]
    return [collapsed((sums < one).sum(axis=1), blank) for one in marks]


def log_likelihoods(probabilities: Array, texts: list[Array], blank: int) -> Array:
    """[model, text], over all alignments, from [model, frame, class]. This is the forward algorithm."""
    # A text's states are its characters, with a blank before, between and after them.
    last = np.array([2 * len(text) for text in texts])
    states = np.full((len(texts), last.max() + 1), blank)
    for row, text in zip(states, texts, strict=True):
        row[1 : 2 * len(text) : 2] = text
    exists = np.arange(states.shape[1]) <= last[:, None]
    may_skip_blank = states[:, 2:] != states[:, :-2]

    mass = np.zeros((len(probabilities), *states.shape))
    mass[..., 0] = 1
    logs = np.zeros(mass.shape[:2])
    for frame in probabilities.swapaxes(0, 1):
        reached = mass.copy()
        reached[..., 1:] += mass[..., :-1]
        reached[..., 2:] += mass[..., :-2] * may_skip_blank
        mass = reached * frame[:, states] * exists
        total = mass.sum(axis=2) + _TINY
        mass /= total[..., None]
        logs += np.log(total)
    is_final = exists & (np.arange(states.shape[1]) >= last[:, None] - 1)
    return logs + np.log((mass * is_final).sum(axis=2) + _TINY)
