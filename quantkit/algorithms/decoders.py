"""The algorithms for a language model: changes of basis that keep its function, and then a fit of its weights.

By itself a rotation makes nearest rounding to 4 bits no better, so it is judged together with the fit that follows it.
"""

import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from quantkit.algorithms.algorithm import Algorithm, Candidate, Context, Declined
from quantkit.algorithms.efforts import EFFORTS, Effort
from quantkit.algorithms.equalization.caches import with_caches_equalized
from quantkit.algorithms.gptq import round_in_order
from quantkit.algorithms.rotation.folding import rotate
from quantkit.algorithms.rotation.heads import with_values_turned
from quantkit.algorithms.rotation.inputs import with_inputs_turned
from quantkit.algorithms.rotation.reweighting import Turned
from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.calibration.observers import ChannelMoments, Request
from quantkit.calibration.statistics import Observed
from quantkit.data.splits import Splits
from quantkit.errors import listed
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.graph.model import Edges, Model, Signature, Tensor
from quantkit.language.decoder import Decoder
from quantkit.language.state import entries_key
from quantkit.ops.layers import layer_of
from quantkit.plan.plan import Plan
from quantkit.plan.planner import Planner
from quantkit.plan.requests import insists_on_integers, main_precision, needs_ranges
from quantkit.recipe import INTEGER_SCHEMES, Recipe, Rule
from quantkit.results.model import Skipped
from quantkit.rewrite.rewriter import rewrite
from quantkit.rewrite.weights import own_grid
from quantkit.runtime.runner import Runner

logger = logging.getLogger(__name__)

# Rounding in float32 gives a KL of about 1e-9, and any weight that was folded wrongly gives far more than this.
_SAME_FUNCTION_KL = 1e-4
# The peaks of the caches' channels need far fewer tokens than a Hessian does.
_PEAK_WINDOWS = 8
_MAX_SHARE_ON_GRIDS = 0.25
# The number of windows of text is all that bounds the work.
ALL_WINDOWS = replace(EFFORTS["balanced"].workload, activations=1e18)

StepOf = Callable[[Model], tuple[Decoder, Signature]]
"""Gives the decoder in a float model, and its decode step with no composites."""


class DecoderTask(Protocol):
    """What these algorithms need to know of how the model is called."""

    def rotated(self, model: Model, recipe: Recipe) -> Turned:
        """For a float model."""

    def to_fit(self, context: Context) -> Context:
        """With a view that reads all of a sample's tokens in one call, and samples for that."""

    def equalized(self, context: Context, model: Model, kept: Container[str], skipped: list[Skipped]) -> Model:
        """A float model whose caches suit the recipe's type. The weights with the `kept` keys stay as they are."""

    def observe(self, model: Model, samples: Splits) -> Mapping[str, Observed]:
        """The statistics of a float model."""


def decoder_efforts(task: DecoderTask, has_text: bool) -> dict[str, Effort]:
    name = "rotation and compensated rounding" if has_text else "rotation"
    rotation = Algorithm(name, partial(propose_rotated, task), work=4)
    rounding = Algorithm("compensated rounding", partial(propose_fitted, task), part_of=rotation)
    steps = (rotation, rounding) if has_text else (rotation,)
    return dict.fromkeys(EFFORTS, Effort(steps, ALL_WINDOWS, rescues=False))


def propose_rotated(task: DecoderTask, context: Context, current: Candidate, fits: bool = True) -> Candidate | None:
    if all(choice.weights is None for choice in current.plan.choices.values()):
        return None  # float16 has range to spare, and gains nothing.
    model = current.planner.model
    dense = [layer.weights for layer in filter(None, map(layer_of, model.ops())) if not layer.is_lookup]
    if 2 * sum(weights.size for weights in dense if weights.is_float) < sum(weights.size for weights in dense):
        raise Declined("the weights came quantized, and stay as they are")
    # A few small matrices, such as Hadamard's, lie on a grid by their nature.
    if sum(_weights_on_grids(current).values()) > _MAX_SHARE_ON_GRIDS * sum(weights.size for weights in dense):
        raise Declined("the weights lie on a grid already, which a rotation would take them off")
    return _planned(task, context, current, task.rotated(model, context.recipe), fits)


def decoder_rotated(model: Model, about: LanguageMetadata, step_of: StepOf, seed: int, runner: Runner) -> Turned:
    skipped = []
    added: list[str] = []
    turned: set[str] = set()
    try:
        model, added, turned = rotate(model, seed, runner.scratch_file(), bool(about.neighbours))
    except NotRotatable as reason:
        skipped.append(Skipped(f"{reason}; each layer's input is turned instead", what="the stream"))
    if not shares_caches(about):
        model, after_heads = with_values_turned(model, *step_of(model), seed)
        turned |= after_heads
    model, turns = with_inputs_turned(model, step_of(model)[1], turned, seed)
    return Turned(model, [*added, *turns], skipped)


def propose_fitted(task: DecoderTask, context: Context, current: Candidate) -> Candidate | None:
    layers = filter(None, map(layer_of, current.planner.model.ops()))
    rounds = any(layer.weights.is_float and current.plan.choices[layer.op.key].weights for layer in layers)
    if not rounds and context.recipe.cache != "int8":
        return None
    return _planned(task, context, current, Turned(current.planner.model, [], []), fits=True)


def shares_caches(about: LanguageMetadata) -> bool:
    """Whether a drafter for speculative decoding reads the caches too, so that what they hold must not change."""
    return any("mtp" in name.lower() for name in about.neighbours)


def _planned(task: DecoderTask, context: Context, current: Candidate, turned: Turned, fits: bool) -> Candidate:
    """For a float model that computes what the current one does."""
    recipe = context.recipe
    model, added, skipped = turned
    if recipe.cache == "int8":
        model = task.equalized(context, model, _weights_on_grids(current), skipped)
    observed = current.planner.observed
    if model is not current.planner.model:
        _check_function(context, current.planner.model, model)
        observed = task.observe(model, context.samples) if needs_ranges(recipe) else {}
    # The new layers are tiny, and whole tensors pass through them. So they get the widest type that is allowed.
    is_static = main_precision(recipe) in INTEGER_SCHEMES and insists_on_integers(recipe)
    gains = {**current.planner.gains, **dict.fromkeys(added, "int16" if is_static else "float")}
    planner = Planner(model, observed, gains)
    if not fits or not len(context.samples.fit):
        return replace(Candidate.planned(planner, recipe, current.range_method), skipped=tuple(skipped))
    plan = planner.plan(recipe, current.range_method)
    # Dynamic layers stand in for static ones during the fit, since their kernels are far quicker.
    stand_in = Candidate.planned(Planner(model, {}, dict.fromkeys(gains, "float")), _dynamic(recipe), "minmax")
    fitted = round_in_order(task.to_fit(context), stand_in) or stand_in
    quantized = rewrite(_with_weights_of(fitted, model, plan), plan) if needs_ranges(recipe) else fitted.quantized
    return Candidate(planner, recipe, plan, quantized, current.range_method, (*skipped, *fitted.skipped))


def _dynamic(recipe: Recipe) -> Recipe:
    """The same weights, with no fixed scale for any activation."""

    def loosened(rule: Rule) -> Rule:
        return replace(rule, precision="dynamic") if rule.precision in INTEGER_SCHEMES else rule

    rules = tuple(map(loosened, recipe.rules))
    scheme = "dynamic" if main_precision(recipe) in INTEGER_SCHEMES else recipe.scheme
    return replace(recipe, scheme=scheme, cache=None, integer_only=False, io=None, rules=rules)


def _with_weights_of(fitted: Candidate, model: Model, plan: Plan) -> Model:
    """A copy of the float model whose layers have the fitted model's integers, wherever those suit the plan."""
    edges = Edges(*fitted.quantized.subgraphs)
    stored = {op.key: layer.weights for op in fitted.quantized.ops() if (layer := layer_of(op, edges))}
    result = model.copy()
    layers = list(filter(None, map(layer_of, result.ops())))
    heads = {id(stored[layer.op.key].data) for layer in layers if not layer.is_lookup}
    for layer in layers:
        weights, choice = stored[layer.op.key], plan.choices[layer.op.key]
        # An int8 lookup can read a head's rows too, so that their table is stored once.
        shares_rows = layer.is_lookup and choice.precision == weights.dtype == "int8" and id(weights.data) in heads
        if weights.quantization and (shares_rows or fitted.plan.choices[layer.op.key].weights == choice.weights):
            layer.op.inputs[layer.spec.position] = weights
    return result


def _weights_on_grids(current: Candidate) -> dict[str, int]:
    """By key, the sizes of the dense layers' weights that their planned form holds as they are."""
    layers = filter(None, (layer_of(op) for op in current.planner.model.ops() if op.kind == "FULLY_CONNECTED"))
    forms = ((layer.weights, current.plan.choices[layer.op.key].weights) for layer in layers if layer.weights.is_float)
    return {weights.key: weights.size for weights, form in forms if form and own_grid(weights.values, form) is not None}


def caches_equalized(
    step_of: StepOf, context: Context, model: Model, on_grids: Container[str], skipped: list[Skipped]
) -> Model:
    decoder, step = step_of(model)
    requests = {name: Request(entries_key(name), ChannelMoments()) for name in decoder.caches}
    seen = context.collect(context.evaluator.view(model), [*requests.values()], context.samples.kept[:_PEAK_WINDOWS])
    peaks = {name: np.maximum(seen[one].high, -seen[one].low) for name, one in requests.items() if one in seen}

    def keeps(weights: Tensor) -> bool:
        return weights.key in on_grids

    model, left = with_caches_equalized(model, decoder, step, peaks, keeps)
    if left:
        reason = "no weights that may change give their channels a factor and take it back"
        skipped.append(Skipped(reason, what=f"the equalization of {listed(left, 3)}"))
    return model


def _check_function(context: Context, before: Model, after: Model) -> None:
    """Every weight takes part in every token, so one window shows a fault."""
    losses = context.difference(before, after, 1).by_task
    divergence = losses.means[losses.worst]
    logger.info("The changed float model differs from the plain one by a KL of %.1g.", divergence)
    if divergence > _SAME_FUNCTION_KL:
        raise Declined(f"it would change the float model's results, by a KL of {divergence:.2g}")
