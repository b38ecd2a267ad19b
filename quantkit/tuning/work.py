"""What the steps of a search take on this computer, in multiply-adds. No clock is read, so results repeat anywhere."""

from quantkit.plan.work import PER_CALL, loading_work, model_work, op_work
from quantkit.targets.catalog import find_target
from quantkit.tasks.calibrated import Calibrated
from quantkit.tuning.space import SearchSpace, State

# Planning and rewriting a model take this many times as long as writing and loading it.
_PLANNING = 3
# The techniques make and measure so many models, and take so many passes over the samples that they fit to.
_CANDIDATES = 5
_FITTING_PASSES = 6
# Starting the program and its workers.
_START = 1.5e10


class SearchWork:
    def __init__(self, calibrated: Calibrated, calls: int) -> None:
        """`calls` is how many a sample has."""
        view = calibrated.task.view(calibrated.model)
        samples = calibrated.samples
        self._calls = calls
        self.sample = (model_work(view) + PER_CALL) * calls
        """Running the float model on one sample."""
        self.loading = loading_work(view)
        self.planning = _PLANNING * self.loading
        effort = calibrated.task.efforts.get(calibrated.task.recipe.effort)
        fitted = min(len(samples.fit), effort.workload.sample_count(view)) if effort else 0
        trials = _CANDIDATES * (self.planning + self.loading + len(samples.held) * self.sample)
        self.making = trials + _FITTING_PASSES * fitted * self.sample if fitted else self.planning
        """One model, as `quantize` makes it. This leaves out the solvers, so it errs low."""
        self.without_search = _START + 2 * samples.read * self.sample + self.making
        """All of a run that has no search."""

    def proxy(self, space: SearchSpace, state: State, samples: int) -> float:
        """Trials run on LiteRT whatever the target, and its int16 is slow."""
        litert = find_target("litert")
        times = (op_work(op) * litert.time_of(op, space.setting(key, state).precision) for key, op in space.ops.items())
        return self.loading + samples * (sum(times) / litert.cpu_time["float"] + PER_CALL) * self._calls

    @property
    def is_slight(self) -> bool:
        """Whether making a model takes far less than starting the program."""
        return 8 * self.making < _START
