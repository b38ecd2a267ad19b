"""Knows which settings go together, and gives only advice that the user can follow and has not yet followed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from quantkit.errors import QuantkitError
from quantkit.graph.model import Model
from quantkit.ops.layers import layer_of
from quantkit.plan.requests import io_type, main_precision
from quantkit.recipe import INTEGER_SCHEMES, MIXED, Recipe
from quantkit.spelling import flag
from quantkit.targets.catalog import option_owners, target_of

Remedy = Mapping[str, Any] | str
"""New values for some of a recipe's fields, or something else to do, in words."""

NO_CALIBRATION: tuple[Remedy, ...] = ({"scheme": "dynamic"}, {"scheme": "weight-only"}, {"scheme": "float16"})
TUNE = "`quantkit tune`"
FLOAT_PORTS: Remedy = {"io": "float", "integer_only": False, "input_range": None}
_INTEGER_SCHEMES: tuple[Remedy, ...] = tuple({"scheme": scheme} for scheme in INTEGER_SCHEMES)


@dataclass(frozen=True)
class Adviser:
    recipe: Recipe
    given: frozenset[str] = frozenset()
    """The command, and the flags outside the recipe, that the user gave. A remedy that names one is left out."""

    def advice(self, *remedies: Remedy) -> str:
        """A sentence to append to a message. It is empty if no remedy is open."""
        found = self.open(*remedies)
        return f" Try {', or '.join(found)}." if found else ""

    def open(self, *remedies: Remedy) -> list[str]:
        """In words, those that would change something and would not be refused."""
        words = (remedy if isinstance(remedy, str) else self._flags(remedy) for remedy in remedies)
        return [text for text in dict.fromkeys(words) if text and not any(given in text for given in self.given)]

    def _flags(self, wanted: Mapping[str, Any]) -> str:
        changes = {name: value for name, value in wanted.items() if not self._has(name, value)}
        stale: dict[str, Any] = dict.fromkeys(("profile", *option_owners())) if "target" in changes else {}
        if not changes or any(_conflicts(replace(self.recipe, **stale | changes))):
            return ""
        return " and ".join(_setting(name, value) for name, value in changes.items())

    def _has(self, name: str, value: Any) -> bool:
        if name == "effort":  # Advice is only ever to do more than the least.
            return self.recipe.effort != "fast"
        return bool(value == (io_type(self.recipe) if name == "io" and value else getattr(self.recipe, name)))


def _setting(name: str, value: Any) -> str:
    if value is None or value is False:
        return f"leaving out {flag(name)}"
    return flag(name) if value is True else f"{flag(name)} {value}"


def recipe_like(quantized: Model) -> Recipe:
    """What a file shows of the settings that made it, for advice on a model from any tool."""
    types = {tensor.dtype for op in quantized.ops() for tensor in op.outputs if tensor.affine}
    ports = [tensor.dtype for tensor in quantized.subgraphs[0].outputs if tensor.affine]
    tables = (layer.weights.quantization for op in quantized.ops() if (layer := layer_of(op)) and layer.channels > 1)
    return Recipe(
        scheme="int16" if types == {"int16"} else "int8" if types else "dynamic",
        io=next((dtype for dtype in ports if dtype in ("int8", "uint8", "int16")), "float"),
        per_tensor=any(table is not None and len(table.scales) == 1 for table in tables),
        effort="fast",
    )


class _Conflict(NamedTuple):
    fault: str
    remedies: tuple[Remedy, ...]


def check_combination(recipe: Recipe) -> None:
    """Refuse settings that contradict each other, before any work is done."""
    if conflicts := list(_conflicts(recipe)):
        faults = " ".join(conflict.fault for conflict in conflicts)
        remedies = (remedy for conflict in conflicts for remedy in conflict.remedies)
        raise QuantkitError(faults + Adviser(recipe).advice(*remedies))


def faults_of(recipe: Recipe) -> str:
    """Why `check_combination` would refuse it, without the advice. It is empty if it would not."""
    return " ".join(conflict.fault for conflict in _conflicts(recipe))


def _conflicts(recipe: Recipe) -> Iterator[_Conflict]:
    main = main_precision(recipe)
    target = target_of(recipe)
    for needed in [main if main in INTEGER_SCHEMES else "float", *["int16"] * (recipe.scheme == MIXED)]:
        if needed not in target.precisions:
            limit = "only in integers" if needed == "float" else f"nothing in {needed}"
            remedies = (*_INTEGER_SCHEMES, {"scheme": "float16"}, {"target": "litert"})
            yield _Conflict(f"The accelerator of {target.name} computes {limit}.", remedies)

    io = io_type(recipe)
    if main not in INTEGER_SCHEMES and (io != "float" or recipe.integer_only):
        wanted = "--integer-only" if recipe.integer_only else f"--io {io}"
        yield _Conflict(
            f"--scheme {recipe.scheme} computes in float, so it cannot give {wanted}.", (*_INTEGER_SCHEMES, FLOAT_PORTS)
        )
    if recipe.input_range and io == "float":
        remedies = ({"io": "int8"}, {"io": "uint8"}, {"input_range": None})
        yield _Conflict("--input-range fixes the scale of integer inputs, and these are float.", remedies)

    precisions = {main, *(rule.precision for rule in recipe.rules)}
    widths = {recipe.weight_bits, *(rule.weight_bits for rule in recipe.rules)}
    if recipe.block_size and ("dynamic" not in precisions or 4 not in widths):
        remedies = ({"scheme": "dynamic", "weight_bits": 4}, {"block_size": None})
        yield _Conflict("Runtimes run blocks correctly only for dynamic layers with 4-bit weights.", remedies)
    if precisions <= {"float16", "float", None} and (recipe.weight_bits != 8 or recipe.per_tensor):
        remedies = ({"weight_bits": 8, "per_tensor": False}, {"scheme": "weight-only"})
        yield _Conflict("--scheme float16 has no integer weights.", remedies)
