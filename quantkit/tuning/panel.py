"""A few samples that stand for many. In most models a few hard samples make most of the error."""

from dataclasses import dataclass

import numpy as np

from quantkit.calibration.data.store import Subset
from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.diagnosis.attribution import Weigh
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluator
from quantkit.kernels import Array

# This share of the chances is spread evenly, since another model may find other samples hard.
_EVEN_SHARE = 0.3


@dataclass(frozen=True)
class Panel:
    samples: Subset
    errors: Errors
    """Of the starting model, on those samples."""

    @property
    def calls(self) -> int:
        return max(len(sample.calls) for sample in self.samples[:4])

    def draw(self, runner: Runner, reference: Program, count: int) -> tuple[Evaluator, Weigh]:
        """Draws samples by their error, and weighs each by how unlikely it was, so that the sums stay unbiased."""
        harm = self.errors.shares().sum(axis=1)
        sizes = _EVEN_SHARE / len(harm) + (1 - _EVEN_SHARE) * harm / (harm.sum() or 1)
        count, chances = min(count, len(harm)), np.zeros(len(harm))
        while (free := chances < 1).any():
            chances[free] = (count - (~free).sum()) * sizes[free] / sizes[free].sum()
            if chances.max() <= 1:
                break
            chances = np.minimum(chances, 1)
        order = np.argsort(-sizes, kind="stable")
        drawn = order[np.diff(np.floor(np.cumsum([0.5, *chances[order]]))) > 0]
        samples = Subset([self.samples.items[place] for place in drawn])

        def weigh(errors: Errors) -> Array:
            return (errors.shares(self.errors.total.scale) / chances[drawn, None]).sum(axis=0)

        return Evaluator(runner, reference, samples, columns=self.errors.columns), weigh
