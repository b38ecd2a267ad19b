"""Each effort is a list of algorithms, and the work that they may do. `fast` has none."""

from dataclasses import dataclass, replace

from quantkit.algorithms.algorithm import Algorithm, Workload
from quantkit.algorithms.equalization.algorithm import EQUALIZATION
from quantkit.algorithms.equalization.gates_and_norms import THROUGH_GATES_AND_NORMS
from quantkit.algorithms.gptq import GPTQ
from quantkit.algorithms.range_search import RANGE_SEARCH
from quantkit.algorithms.refit import BIAS_CORRECTION, REFIT


@dataclass(frozen=True)
class Effort:
    steps: tuple[Algorithm, ...]
    workload: Workload
    never_behind: str | None = None
    """A cheaper effort whose result is made too, and kept unless this one's is at least as good."""
    rescues: bool = True
    """Whether a result that is still ruined gets the rescue."""


# Scales come first, since changing them would undo a fit. GPTQ alone serves the layers that the refit cannot reach
# in order, and gives the refit a better model to start from.
EQUALIZING = (THROUGH_GATES_AND_NORMS, replace(EQUALIZATION, part_of=THROUGH_GATES_AND_NORMS))
_STEPS = (*EQUALIZING, RANGE_SEARCH, GPTQ, REFIT, BIAS_CORRECTION)

_BALANCED = Workload(activations=3.4e8, rows=8192, row_values=2e6, products=2e10, replays=2, cached_bytes=3e9)
_BEST = Workload(activations=1.5e9, rows=32768, row_values=1e7, products=1e11, replays=8, cached_bytes=1.2e10)
EFFORTS = {"balanced": Effort(_STEPS, _BALANCED), "best": Effort(_STEPS, _BEST, never_behind="balanced")}
