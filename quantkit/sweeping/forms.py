"""The forms that a sweep tries, and those that are not worth their time. The planner says which a target runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.evaluation.measures import CLOSE_DB, DAMAGED_DB
from quantkit.graph.model import Model
from quantkit.ops.layers import layer_of
from quantkit.plan.advice import faults_of
from quantkit.plan.plan import Choice
from quantkit.plan.work import op_work
from quantkit.recipe import MIXED, SCHEMES, Recipe
from quantkit.results.model import QuantizedModel
from quantkit.spelling import flag
from quantkit.targets.catalog import find_target, target_of

# XNNPACK takes multiples of this, and the smallest blocks are the most accurate.
_BLOCK_SIZE = 32
# Blocks that hold fewer of the weights than this give nearly the file that a scale per channel does.
_MIN_SHARE_IN_BLOCKS = 0.5
# A form that is this many times slower than float takes most of a sweep's time.
_SLOW_FACTOR = 3
# For one pass over the samples, in multiply-adds at int8's speed. From the first on, a form takes tens of seconds to
# make. From the second on, a slow one takes several minutes.
_LARGE_WORK = 5e10
_MAX_SLOW_WORK = 3e12
_DB_PER_BIT = 6.0


@dataclass(frozen=True)
class Form:
    scheme: str
    weight_bits: int = 8
    block_size: int | None = None

    @property
    def name(self) -> str:
        """For the row and its file, such as dynamic-w4-b32."""
        bits = f"-w{self.weight_bits}" * (self.weight_bits != 8)
        return self.scheme + bits + f"-b{self.block_size}" * bool(self.block_size)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(vars(self))

    def recipe(self, base: Recipe) -> Recipe:
        return replace(base, **self.settings)

    def flags(self, base: Recipe) -> str:
        """What `quantize` needs beside the flags that gave the base."""
        changed = {name: value for name, value in self.settings.items() if value != getattr(base, name)}
        return " ".join(f"{flag(name)} {value or 0}" for name, value in ({"scheme": self.scheme} | changed).items())


@dataclass(frozen=True)
class Planned:
    """What the graph alone shows of a form."""

    model: Model
    """What each call of a sample runs."""
    choices: Mapping[str, Choice]
    calls: int
    """Of all the samples."""

    def work(self, precision: str = "") -> float:
        """Of one pass over the samples, as planned or at this precision. Any target's model is fitted on LiteRT."""
        here = find_target("litert")
        ops = (op for op in self.model.ops() if op.key in self.choices)
        times = (op_work(op) * here.time_of(op, precision or self.choices[op.key].precision) for op in ops)
        return self.calls * sum(times)

    @property
    def share_in_blocks(self) -> float:
        sizes = [
            (layer.weights.size, form)
            for op in self.model.ops()
            if op.key in self.choices and (layer := layer_of(op)) and (form := self.choices[op.key].weights)
        ]
        return sum(size for size, form in sizes if form.block_size) / max(sum(size for size, _ in sizes), 1)


@dataclass(frozen=True)
class Wanted:
    """The schemes and widths that the user named. Where none is named, all are wanted."""

    schemes: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()
    block_size: int | None = None

    @classmethod
    def of(cls, scheme: str | Sequence[str] | None, bits: int | Sequence[int] | None, block: int | None) -> "Wanted":
        """It checks them, as a recipe does."""
        schemes, widths = (_several(value) for value in (scheme, bits))
        for settings in (*({"scheme": one} for one in schemes), *({"weight_bits": one} for one in widths)):
            Recipe(**settings)
        Recipe(block_size=block)
        return cls(schemes, widths, block)

    def forms(self, base: Recipe) -> list[Form]:
        """Each scheme from its widest weights down. A width or blocks that mean nothing to a scheme are no form."""
        block_size = _BLOCK_SIZE if self.block_size is None else self.block_size
        forms = [
            Form(scheme, bits, blocks)
            for scheme in SCHEMES
            for bits in sorted(set(self.widths or target_of(base).widths), reverse=True)
            for blocks in dict.fromkeys([None, block_size or None])
            if scheme in (self.schemes or SCHEMES)
        ]
        if not (meaningful := [form for form in forms if not faults_of(form.recipe(Recipe()))]):
            raise QuantkitError(faults_of(forms[0].recipe(Recipe())))
        return meaningful

    def why_left_out(self, form: Form, planned: Planned, made: Mapping[Form, QuantizedModel]) -> str:
        """Why a form that the target may run is not worth making. It is empty if it is, or if the user named it."""
        if form.block_size and not self.block_size and 0 < planned.share_in_blocks < _MIN_SHARE_IN_BLOCKS:
            return f"Most of the weights cannot be in blocks. --block-size {form.block_size} makes it."
        is_large = planned.work("float") > _LARGE_WORK
        if not self.schemes:
            plain = made.get(replace(form, scheme="int8"))
            if form.scheme == MIXED and plain and _needs_nothing_wider(plain):
                return "The int8 scheme left no op in float, so none is to be put in int16. --scheme mixed makes it."
            is_narrow = form.weight_bits < 8
            # XNNPACK takes no layer whose weights are expanded from under 8 bits.
            expands_each_call = is_narrow and form.scheme == "weight-only"
            is_slow = expands_each_call or planned.work() > _SLOW_FACTOR * planned.work("float")
            if is_slow and (planned.work() > _MAX_SLOW_WORK or (is_large and is_narrow)):
                return f"It takes long, as LiteRT runs it far slower than float. --scheme {form.scheme} makes it."
        wider = (model for other, model in made.items() if replace(other, weight_bits=form.weight_bits) == form)
        if not self.widths and any(_has_no_bits_to_spare(model, form, is_large) for model in wider):
            return f"With more bits it is near damage, or past it. --weight-bits {form.weight_bits} makes it."
        return ""


def _several(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple | set) else (value,)


def _needs_nothing_wider(plain: QuantizedModel) -> bool:
    """On a target of integers, only the mixed scheme lets the rescue raise the ends of a model that is merely noisy."""
    is_close = plain.comparison is not None and plain.comparison._decisive_db >= CLOSE_DB
    had_its_chance = is_close or plain.rescue is not None or not target_of(plain.recipe).prefers_integers
    return had_its_chance and all(op.precision == "int8" for op in plain.ops)


def _has_no_bits_to_spare(wider: QuantizedModel, form: Form, is_large: bool) -> bool:
    """The rescue would take long to give the bits back. A fit gains most with 4 bits, so 8 do not foretell those."""
    bits = wider.recipe.weight_bits
    if not is_large or bits == 8 or wider.comparison is None:
        return wider.damaged
    return wider.comparison._decisive_db - _DB_PER_BIT * (bits - form.weight_bits) < DAMAGED_DB
