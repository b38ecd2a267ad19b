"""Proxy evaluations. They keep the starting model's ranges and rounded weights, where `quantize` would fit anew."""

from dataclasses import dataclass

from quantkit.algorithms.algorithm import Candidate
from quantkit.graph.constants import real_values
from quantkit.graph.model import FLOAT, Edges, Model, Op, Tensor
from quantkit.kernels import Array
from quantkit.kernels.measures import worst_db
from quantkit.ops.layers import Layer, layer_of
from quantkit.plan.work import model_work
from quantkit.recipe import Recipe
from quantkit.rewrite.rewriter import rewrite
from quantkit.tuning.importance import ImportanceSampler

# In multiply-adds for one evaluation: about a second of one core. The bounds on the samples keep a large model's
# figure steady and a small model's search quick.
_WORK = 3e10
_MIN_SAMPLES = 16
_MAX_SAMPLES = 48


@dataclass(frozen=True)
class ProxyEvaluation:
    ratios: Array
    """Noise over signal, for each part of each output."""
    size_bytes: int

    @property
    def sqnr_db(self) -> float:
        return worst_db(self.ratios)


class Proxy:
    def __init__(self, view: Model, start: Candidate, sampler: ImportanceSampler, widest: Recipe) -> None:
        """`widest` raises all the activations that the search may raise."""
        affordable = int(_WORK / (model_work(view) * sampler.calls))
        count = min(max(affordable, _MIN_SAMPLES), _MAX_SAMPLES)
        self._evaluator, self._weigh = sampler.draw(count)
        # A refit bends each layer to cancel the error before it. Where that error is large, the bent weights are
        # worse than unfitted ones once it is gone, and would hide what a change gains.
        unfitted = Candidate.planned(start.planner, start.recipe, start.range_method)
        self.basis = max((start, unfitted), key=lambda basis: self._measure(basis, widest).sqnr_db)
        """The model whose weights the proxy keeps."""

    def measure(self, recipe: Recipe) -> ProxyEvaluation:
        return self._measure(self.basis, recipe)

    def _measure(self, basis: Candidate, recipe: Recipe) -> ProxyEvaluation:
        evaluation = self._evaluator.evaluate(_proxy_model(basis, recipe))
        return ProxyEvaluation(self._weigh(evaluation.errors), evaluation.size_bytes)


def _proxy_model(basis: Candidate, recipe: Recipe) -> Model:
    edges = Edges(*basis.quantized.subgraphs)
    rounded = {op.key: layer for op in basis.quantized.ops() if (layer := layer_of(op, edges))}
    plan = basis.planner.plan(recipe, basis.range_method)
    model = basis.planner.model.copy()
    for op in model.ops():
        choice = plan.choices.get(op.key)
        keeps_form = choice and choice.weights and choice.weights == basis.plan.choices[op.key].weights
        if keeps_form and op.key in rounded:
            _take_fitted(op, rounded[op.key])
    return rewrite(model, plan)


def _take_fitted(op: Op, fitted: Layer) -> None:
    """Give a float op the rounded weights, which the rewrite then keeps, and the bias that was fitted with them."""
    op.inputs[fitted.spec.position] = fitted.weights
    if fitted.bias and fitted.spec.bias is not None:
        values = real_values(fitted.bias)
        bias = Tensor(fitted.bias.key, fitted.bias.name, FLOAT, values.shape, data=values)
        op.inputs = [*op.inputs[: fitted.spec.bias], bias]
