"""Runs a tapped model over samples and merges what the workers saw."""

from collections.abc import Iterable

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Runner
from quantkit.calibration.runtime.sample import Sample
from quantkit.calibration.statistics import Observed, merge_into
from quantkit.kernels.affine import Range
from quantkit.kernels.histogram import Histogram
from quantkit.progress import progress_bar


def collect(runner: Runner, tapped: Program, samples: Iterable[Sample], count: int | None) -> dict[str, Observed]:
    """Statistics by tap key. A tensor that was never computed has none."""
    total: dict[str, Observed] = {}
    with progress_bar("Calibrating", count, runner.progress) as advance:
        for shard, rows in runner.run("observe", [tapped], samples):
            for key, low, high, bins, counts in rows:
                if low <= high:
                    histogram = Histogram() if bins is None else Histogram(bins, counts)
                    # Adding zero turns -0.0 into 0.0, which would otherwise depend on the order of samples.
                    merge_into(total, key, Observed(Range(low + 0.0, high + 0.0), histogram))
            advance(len(shard))
    return total
