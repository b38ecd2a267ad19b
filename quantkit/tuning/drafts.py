"""Quick trials. They keep the starting model's ranges and fitted weights, where `quantize` would fit them anew."""

from dataclasses import dataclass

from quantkit.algorithms.algorithm import Candidate
from quantkit.diagnosis.work import model_work
from quantkit.graph.constants import real_values
from quantkit.graph.model import FLOAT, Edges, Model, Tensor
from quantkit.job import Job
from quantkit.kernels import Array
from quantkit.kernels.measures import worst_db
from quantkit.ops.layers import layer_of
from quantkit.recipe import Recipe
from quantkit.rewrite.rewriter import rewrite
from quantkit.tuning.panel import Panel

# In multiply-adds for one trial: about a second of one core.
_WORK = 3e10
_SAMPLES = (16, 48)


@dataclass(frozen=True)
class Draft:
    ratios: Array
    size_bytes: int

    @property
    def sqnr_db(self) -> float:
        return worst_db(self.ratios)


class Drafts:
    def __init__(self, job: Job, start: Candidate, panel: Panel) -> None:
        self._start, edges = start, Edges(*start.quantized.subgraphs)
        self._fitted = {op.key: layer for op in start.quantized.ops() if (layer := layer_of(op, edges))}
        work = model_work(job.model) * panel.calls
        count = min(max(int(_WORK / work), _SAMPLES[0]), _SAMPLES[1])
        self._evaluator, self._weigh = panel.draw(job.runner, job.reference, count)

    def measure(self, recipe: Recipe) -> Draft:
        evaluation = self._evaluator.evaluate(self._model(recipe))
        return Draft(self._weigh(evaluation.errors), evaluation.size_bytes)

    def _model(self, recipe: Recipe) -> Model:
        start = self._start
        plan, model = start.planner.plan(recipe, start.range_method), start.planner.model.copy()
        for op in model.ops():
            fitted, choice = self._fitted.get(op.key), plan.choices.get(op.key)
            if fitted and choice and choice.weights and choice.weights == start.plan.choices[op.key].weights:
                op.inputs[fitted.spec.position] = fitted.weights
                if fitted.bias and fitted.spec.bias is not None:
                    values = real_values(fitted.bias)
                    bias = Tensor(fitted.bias.key, fitted.bias.name, FLOAT, values.shape, data=values)
                    op.inputs = [*op.inputs[: fitted.spec.bias], bias]
        return rewrite(model, plan)
