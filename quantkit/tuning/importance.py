"""Estimates the error on many samples from a few, by importance sampling. A few hard samples often make most of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.data.store import Subset
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.evaluation.losses import Losses
from quantkit.kernels import Array
from quantkit.kernels.measures import worst_db
from quantkit.runtime.program import Program

# This share of the probability is uniform, since other samples may be hard for a model with other precisions. It also
# bounds a sample's weight.
_EVEN_SHARE = 0.3
# The samples of one model are of much the same length.
_PEEKED_SAMPLES = 4


def calls_in(samples: Subset) -> int:
    """The most calls among the first few samples, to estimate the work of running one."""
    return max(len(item.sample.calls) for item in samples.items[:_PEEKED_SAMPLES])


@dataclass(frozen=True)
class Draw:
    """A few samples. Each is weighed by how unlikely it was, so that the sums stay unbiased."""

    sampler: "ImportanceSampler"
    evaluator: Evaluator
    chances: Array

    def __len__(self) -> int:
        return len(self.chances)

    def ratios(self, errors: Errors) -> Array:
        """From a model's errors on these samples to its ratios on all, by what the search steers by."""
        losses = self.sampler.losses
        return losses(self.sampler.errors).estimate(losses(errors), self.chances)

    def sqnr_db(self, errors: Errors) -> float:
        return worst_db(self.sampler.errors.by_sqnr.estimate(errors.by_sqnr, self.chances))


@dataclass(frozen=True)
class ImportanceSampler:
    evaluator: Evaluator
    """Of the same model, on any samples."""
    samples: Subset
    errors: Errors
    """Of the starting model, on those samples."""
    losses: Callable[[Errors], Losses]

    @property
    def calls(self) -> int:
        return calls_in(self.samples)

    def draw(self, count: int, reference: Program | None = None) -> Draw:
        """Draws samples by their loss. With a `reference` of its own, the evaluator takes models that are views."""
        hardness = self.losses(self.errors).shares().sum(axis=1)
        importance = _EVEN_SHARE / len(hardness) + (1 - _EVEN_SHARE) * hardness / (hardness.sum() or 1)
        chances = _chances(importance, min(count, len(importance)))
        # Systematic sampling: lay the chances end to end, and take the sample under every whole number.
        order = np.argsort(-importance, kind="stable")
        drawn = order[np.diff(np.floor(np.cumsum([0.5, *chances[order]]))) > 0]
        samples = Subset([self.samples.items[place] for place in drawn])
        view = self.evaluator.view if reference is None else lambda model: model
        reference = reference or self.evaluator.reference
        evaluator = Evaluator(self.evaluator.runner, reference, samples, parts=lambda _: self.errors.parts, view=view)
        return Draw(self, evaluator, chances[drawn])


def _chances(importance: Array, count: int) -> Array:
    """In proportion to the importance, but at most 1, and adding up to the count."""
    chances = np.zeros(len(importance))
    while (uncertain := chances < 1).any():
        left = count - (~uncertain).sum()
        chances[uncertain] = left * importance[uncertain] / importance[uncertain].sum()
        if chances.max() <= 1:
            break
        chances = np.minimum(chances, 1)
    return chances
