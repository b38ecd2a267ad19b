"""Measures what each of many fake quantizations does to the outputs, in a bounded number of runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from quantkit.diagnosis.fake_quantization import FakeQuantization, fake_quantized
from quantkit.diagnosis.tails import Tails
from quantkit.evaluation.errors import Errors
from quantkit.evaluation.evaluator import Evaluation, Evaluator
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.plan.work import PER_CALL, loading_work, model_work
from quantkit.progress import progress_bar

# However large the model, it gets this many samples and runs, or the ranking would say nothing.
_MIN_SAMPLES = 4
_MIN_RUNS = 24
# Caching the activations takes as long as a few runs.
_RUNS_WORTH_A_CACHE = 8

Source = Callable[[], Sequence[FakeQuantization]]
"""One source of error. It is a function that is called when its turn comes, to keep few copies of weights."""


@dataclass(frozen=True)
class Effect:
    """What one source does to the outputs."""

    ratios: Array
    """Noise over signal, for each output."""
    alone: bool
    """False if it is an even share of what several neighbours did together."""


def affordable(model: Model, sources: int, calls: int, most_samples: int, work: float) -> tuple[int, int]:
    """How many samples of so many calls, and how many runs, an amount of work pays for."""
    per_sample = (model_work(model) + PER_CALL) * calls
    per_run = loading_work(model)
    samples = int((work / max(sources, 1) - per_run) / per_sample)
    samples = min(max(samples, _MIN_SAMPLES), most_samples)
    return samples, max(int(work / (per_run + samples * per_sample)), _MIN_RUNS)


Weigh = Callable[[Errors], Array]
"""From the errors on the evaluator's samples to noise over signal for each output."""


def attribute(
    evaluator: Evaluator,
    model: Model,
    sources: Sequence[Source],
    runs: int,
    weigh: Weigh = lambda errors: errors.ratios,
    stop: Callable[[], bool] = lambda: False,
) -> list[Effect]:
    """With too few runs for one each, neighbours are measured together, and the worst batches split first."""
    size = 1 if len(sources) <= runs else math.ceil(2 * len(sources) / runs)
    fresh = [range(start, min(start + size, len(sources))) for start in range(0, len(sources), size)]
    measured: dict[range, Array] = {}
    tails = Tails(evaluator, model)
    places = [tails.place_of(source()) for source in sources] if len(fresh) >= _RUNS_WORTH_A_CACHE else []
    tails.cut_for(places)

    def tail_of(batch: range) -> int:
        return tails.number_at(min(places[batch.start : batch.stop], default=0))

    def variant(batch: range) -> Model:
        return fake_quantized(tails[tail_of(batch)].model, [item for place in batch for item in sources[place]()])

    def evaluated(batches: list[range]) -> Iterator[tuple[range, Evaluation]]:
        for number in sorted(set(map(tail_of, batches))):
            own = [batch for batch in batches if tail_of(batch) == number]
            yield from zip(own, tails[number].evaluator.evaluate_each(partial(variant, b) for b in own), strict=True)

    with progress_bar("Ranking layers", min(runs, len(sources)), evaluator.runner.progress, "runs") as advance:
        while fresh:
            for batch, evaluation in evaluated(fresh):
                measured[batch] = weigh(evaluation.errors)
                runs -= 1
                advance(1)
                if stop():
                    return []
            worst = max((b for b in measured if len(b) > 1), key=lambda b: measured[b].max(initial=0), default=None)
            fresh = []
            if worst and runs >= 2:
                del measured[worst]
                fresh = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
    batches = sorted(measured, key=lambda batch: batch.start)
    return [Effect(measured[batch] / len(batch), len(batch) == 1) for batch in batches for _ in batch]
