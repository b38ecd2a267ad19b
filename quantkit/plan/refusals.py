"""Plans that do not give what the user asked for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from quantkit.errors import QuantkitError, indented, listed
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import Op
from quantkit.ops.layers import Granularity, Layer
from quantkit.ops.table import WEIGHT_AXES
from quantkit.plan.advice import NO_CALIBRATION, Adviser, Remedy
from quantkit.plan.plan import Choice, Plan
from quantkit.plan.planner import Planner
from quantkit.plan.reasons import TARGET_LACKS, Cause, Ground, Reason
from quantkit.plan.requests import forbids_float, main_precision
from quantkit.plan.weight_formats import form_refusal
from quantkit.recipe import INTEGER_SCHEMES
from quantkit.targets.catalog import alternatives, target_of
from quantkit.targets.target import Target

_WEIGHT_SCHEMES = (*INTEGER_SCHEMES, "dynamic", "weight-only")
# A few ops show what is wrong, and more would bury the remedy.
_LISTED_OPS = 3


def refuse_if_unmet(planner: Planner, plan: Plan, adviser: Adviser) -> None:
    """Raise an error that names the ops at fault and a remedy, if the plan misses the point of the recipe."""
    recipe = adviser.recipe
    choices = {op: plan.choices[op.key] for op in planner.model.ops() if op.key in plan.choices}
    layers = [node.layer for node in planner.network.nodes if node.layer]
    if not planner.observed:
        _refuse_unknown_ranges(choices, adviser)
    if forbids_float(recipe):
        _refuse_float_ops(choices, adviser, is_decoder=bool(planner.model.buffers))
    _refuse_impossible_weights([layer for layer in layers if layer.weights.is_float], adviser)
    changed = [choice for choice in choices.values() if choice.reason is not Reason.CAME_QUANTIZED]
    main = main_precision(recipe)
    if main not in INTEGER_SCHEMES and not recipe.cache and not any(choice.precision == main for choice in changed):
        _refuse_unused_scheme(choices, layers, adviser)
    # Rules that keep ops wide are as much a request as the scheme is, and the searches write such rules.
    if not any(choice.reason is Reason.RULE for choice in changed) and all(c.precision == "float" for c in changed):
        _refuse_all_float(choices, adviser)
    if recipe.weight_bits < 8 and not any(rule.precision or rule.weight_bits for rule in recipe.rules):
        _refuse_wide_weights(choices, adviser)


def _described(choices: dict[Op, Choice], most: int = _LISTED_OPS) -> list[str]:
    lines = [f"{op.type} {op.name}: {choice.message or choice.precision}" for op, choice in choices.items()]
    return indented(lines, most)


def _refuse_unknown_ranges(choices: dict[Op, Choice], adviser: Adviser) -> None:
    if unseen := [op for op, choice in choices.items() if choice.reason is Reason.NEVER_RAN]:
        raise QuantkitError(
            f"The model carries no ranges for {len(unseen)} op(s), such as {unseen[0].type} {unseen[0].name}."
            + adviser.advice("giving samples with --data", "statistics with --stats", *NO_CALIBRATION)
        )


def _refuse_float_ops(choices: dict[Op, Choice], adviser: Adviser, is_decoder: bool) -> None:
    free = {op: one for op, one in choices.items() if not one.reason or one.reason.ground is not Ground.RUNTIME}
    if floats := {op: choice for op, choice in free.items() if choice.precision not in INTEGER_SCHEMES}:
        flag = "--integer-only" if adviser.recipe.integer_only else "--scheme mixed"
        allowing = {"integer_only": False, "scheme": "int16" if is_decoder else main_precision(adviser.recipe)}
        cutting = ["ending the model before those ops with --cut-at"] * (not is_decoder)
        raise QuantkitError(
            f"{flag} cannot be met, since these ops would stay float:",
            *_described(floats, len(floats)),
            adviser.advice(allowing, *cutting).strip(),
        )


def _refuse_unused_scheme(choices: dict[Op, Choice], layers: list[Layer], adviser: Adviser) -> None:
    """No op takes the scheme. That is an error if the target or the model's weights are the cause."""
    if denied := {op: choice for op, choice in choices.items() if choice.reason in TARGET_LACKS}:
        raise QuantkitError(
            f"The target cannot run --scheme {adviser.recipe.scheme}:",
            *_described(denied),
            adviser.advice({"scheme": "int8"}, {"target": "litert"}).strip(),
        )
    if layers and not any(layer.weights.is_float for layer in layers):
        narrower = [{"weight_bits": 4}] * any(layer.weights.dtype not in PACKED_BITS for layer in layers)
        raise QuantkitError(
            "The model's weights are already quantized, so nothing would change."
            + adviser.advice("the float model", *narrower)
        )


def _refuse_all_float(choices: dict[Op, Choice], adviser: Adviser) -> None:
    if main_precision(adviser.recipe) in INTEGER_SCHEMES:
        raise QuantkitError("Nothing would be quantized, since every op stays float:", *_described(choices))
    raise QuantkitError(
        f"Nothing would be quantized, since the model has no weights that --scheme {adviser.recipe.scheme} can narrow."
    )


def _refuse_wide_weights(choices: dict[Op, Choice], adviser: Adviser) -> None:
    bits = adviser.recipe.weight_bits
    weighted = {op: choice for op, choice in choices.items() if op.kind in WEIGHT_AXES or choice.weights}
    if not any(choice.weights and choice.weights.bits <= bits for choice in weighted.values()):
        raise QuantkitError(
            f"No weights would get {bits} bits.{adviser.advice({'weight_bits': 8})}", *_described(weighted)
        )


class _WeightSettings(NamedTuple):
    """The settings that decide whether a layer can have its weights as asked."""

    scheme: str
    bits: int
    block_size: int
    target: Target


def _refuse_impossible_weights(layers: list[Layer], adviser: Adviser) -> None:
    """Single layers may fall back to a wider form, with a reason. A form that none can take is an error."""
    recipe = adviser.recipe
    main = main_precision(recipe)
    precisions = {main, *(rule.precision for rule in recipe.rules)}
    schemes = [scheme for scheme in _WEIGHT_SCHEMES if scheme in precisions]
    if recipe.weight_bits == 8 or not layers or not schemes:
        return
    main_scheme = main if main in schemes else schemes[0]
    asked = _WeightSettings(main_scheme, recipe.weight_bits, recipe.block_size or 0, target_of(recipe))
    if any(_is_possible(layers, asked._replace(scheme=scheme)) for scheme in schemes):
        return
    causes = [
        f"{layer.op.type} {layer.op.name}: {cause.message}"
        for layer in sorted(layers, key=lambda layer: -layer.weights.size)
        if (cause := _refusal(layer, asked))
    ]
    wanted = f"{asked.bits}-bit weights" + (f" in blocks of {asked.block_size}" if asked.block_size else "")
    raise QuantkitError(
        f"No layer can take {wanted} on {asked.target.name}:",
        *indented(causes, _LISTED_OPS),
        f"Any one of these would work: {listed(adviser.open(*_remedies(layers, asked)))}.",
    )


def _remedies(layers: list[Layer], asked: _WeightSettings) -> list[Remedy]:
    """The single flags that would make the weights possible."""

    def working(setting: str, field: str, values: Iterable[Any]) -> list[Remedy]:
        return [{setting: value} for value in values if _is_possible(layers, asked._replace(**{field: value}))]

    if asked.block_size:
        remedies = [*working("block_size", "block_size", (32, 16)), {"block_size": None}]
    else:
        remedies = working("weight_bits", "bits", (4, 8)) + working("scheme", "scheme", _WEIGHT_SCHEMES)
    others = [target for target in alternatives() if _is_possible(layers, asked._replace(target=target))]
    return [*remedies, *({"target": target.name} for target in others)]


def _is_possible(layers: list[Layer], asked: _WeightSettings) -> bool:
    return any(_refusal(layer, asked) is None for layer in layers)


def _refusal(layer: Layer, asked: _WeightSettings) -> Cause | None:
    """Why the layer can take none of the forms that would satisfy the settings."""
    granularities: list[Granularity] = ["block"] if asked.block_size else ["channel", "tensor"]
    if layer.is_lookup:
        precisions = ["dynamic"]
    elif asked.scheme == "dynamic":
        precisions = ["dynamic", "weight-only"]
    else:
        precisions = [asked.scheme]
    refusals = [
        form_refusal(
            layer, precision, asked.target.weight_form(asked.bits, granularity, asked.block_size), asked.target
        )
        for precision in precisions
        for granularity in granularities
    ]
    return refusals[0] if all(refusals) else None
