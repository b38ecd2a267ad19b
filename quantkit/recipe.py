"""Everything that decides a quantized model's bytes, apart from the model and the samples."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from quantkit.calibration.ranges import METHODS
from quantkit.data.feed import STATE_MODES
from quantkit.errors import QuantkitError, listed, near_names
from quantkit.files import PathLike, open_text, replacing
from quantkit.graph.codes import OP_CODES
from quantkit.spelling import flag
from quantkit.targets.catalog import find_target, profile_copy

FORMAT_VERSION = 1
INTEGER_SCHEMES = ("int8", "int16")
_UNIFORM_SCHEMES = (*INTEGER_SCHEMES, "dynamic", "weight-only", "float16")
MIXED = "mixed"
"""A scheme for a whole model. Each of its ops has int8 or int16."""
SCHEMES = (*_UNIFORM_SCHEMES, MIXED)
CHOICES: dict[str, tuple[Any, ...]] = {
    "scheme": SCHEMES,
    "precision": (*_UNIFORM_SCHEMES, "float"),
    "io": ("float", "int8", "uint8", "int16"),
    "effort": ("fast", "balanced", "best"),
    "ranges": METHODS,
    "weight_bits": (8, 4, 3, 2),
    "cache": INTEGER_SCHEMES,
    "state": STATE_MODES,
    "task": ("classes", "ranking", "detections", "masks", "keypoints", "embedding", "tokens", "transcript", "signal"),
    "integer_only": (False, True),
    "per_tensor": (False, True),
    "split_outputs": (False, True),
    "rescue": (False, True),
}
_COUNTS = ("block_size", "samples", "seed")
_BUDGETS = ("max_ram", "max_size")
# Well within float32, in which scales are stored.
_MAX_INPUT_SPAN = 1e30


def _check_fields(settings: "Rule | Recipe") -> None:
    """Types must match too, so that True does not pass for 1, nor 8.0 for 8."""
    for item in fields(settings):
        value = getattr(settings, item.name)
        if value is None and item.default is None:
            continue
        options = CHOICES.get(item.name)
        if options and not any(value == option and type(value) is type(option) for option in options):
            raise QuantkitError(f"{item.name} must be one of {listed(options)}, not {value!r}.")
        if item.name in _COUNTS and (type(value) is not int or not 0 <= value < 2**63):
            raise QuantkitError(f"{item.name} must be a whole number, 0 or more, not {value!r}.")
    if settings.block_size and settings.per_tensor:
        raise QuantkitError("block_size and per_tensor contradict each other. Give one of them.")


def _matches(text: str, pattern: str | None) -> bool:
    return pattern is None or text == pattern or fnmatchcase(text, pattern)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Settings for the ops that match every selector given. A later rule overrides an earlier one."""

    op: str | None = None
    """An op type such as CONV_2D; * and ? are wildcards."""
    name: str | None = None
    """The name of the op's output; * and ? are wildcards."""
    at: str | None = None
    """One op, by the address that `inspect` shows, for names that repeat."""
    precision: str | None = None
    """The name of a scheme other than mixed, or float."""
    weight_bits: int | None = None
    """8, 4, 3 or 2. Only micro takes 3."""
    block_size: int | None = None
    """One scale for every so many weights."""
    per_tensor: bool | None = None
    """Whether all of a layer's weights have one scale."""
    ranges: str | None = None
    """How the range of the op's output is chosen: minmax, percentile, mse or entropy."""
    note: str | None = None
    """Why the rule is there. It changes nothing."""

    def __post_init__(self) -> None:
        _check_fields(self)
        if not all(isinstance(text, str | None) for text in (self.op, self.name, self.at, self.note)):
            raise QuantkitError("A rule's op, name, at and note must be text.")
        if not self.settings:
            raise QuantkitError("A rule sets nothing. Give it a precision, weight_bits or ranges.")

    @classmethod
    def keeping_float(cls, pattern: str) -> "Rule":
        """A builtin op's type selects by type; anything else is a pattern of names."""
        return cls(op=pattern, precision="float") if pattern in OP_CODES else cls(name=pattern, precision="float")

    @property
    def settings(self) -> dict[str, Any]:
        """What it sets, by name, without its selectors and its note."""
        return {name: value for name, value in _given(self).items() if name not in ("op", "name", "at", "note")}

    def matches(self, op_type: str, name: str, address: str) -> bool:
        """Whether an op with this type, name and address passes every selector."""
        return _matches(op_type, self.op) and _matches(name, self.name) and self.at in (None, address)


def _given(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in vars(rule).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a run. Each is also an argument of `quantize`, and a flag of the command."""

    scheme: str = "int8"
    """What becomes integer: int8, int16, mixed, dynamic, weight-only or float16."""
    target: str = "litert"
    """A target's name, or the path of a profile in TOML."""
    io: str | None = None
    """Unset, it is float, or the scheme's integer type for micro and ethos-u."""
    input_range: tuple[float, float] | None = None
    """The real values that integer inputs span, if calibration is not to decide that."""
    cut_at: tuple[str, ...] = ()
    """Tensors at which the model is to end, by their names or their ops' addresses."""
    split_outputs: bool = False
    """Whether each part of a joined output, such as boxes beside scores, becomes an output of its own."""
    integer_only: bool = False
    """Whether an op that would stay float is an error."""
    effort: str = "balanced"
    """How much work goes into accuracy: fast, balanced or best."""
    task: str | None = None
    """What the outputs hold, and so how they are judged. Unset, it is recognized."""
    rescue: bool = True
    """Whether the regions that ruin a model, and light ops at its ends that do much harm, get a higher precision."""
    ranges: str | None = None
    """Unset, the held-out samples decide between mse and minmax."""
    weight_bits: int = 8
    """8, 4, 3 or 2. Only micro takes 3."""
    block_size: int | None = None
    """One scale for every so many weights. It needs the dynamic scheme and 4 bits."""
    per_tensor: bool = False
    """Whether all of a layer's weights have one scale, in place of one for each output channel."""
    cache: str | None = None
    """int8 or int16, for a language model's caches of keys and values. Unset, they have the activations' type."""
    max_ram: int | None = None
    """The largest arena in bytes, for micro and ethos-u."""
    max_size: int | None = None
    """The largest file in bytes."""
    samples: int | None = None
    """How many samples to use; 0 for all. Unset, it is at most 500."""
    seed: int = 0
    """Chooses those samples, and the ones that are held out or set aside."""
    state: str | None = None
    """Whether a stateful model's state is to carry from sample to sample, or reset."""
    feedback: Mapping[str, str] = field(default_factory=dict)
    """From an output's name to the input that takes it on a later call."""
    language: str | None = None
    """For Whisper, the code of the samples' language. Unset, the float model tells that for each sample."""
    prompt: str | None = None
    """An encoder-decoder's first tokens, as text or as ids with commas. Plain words follow the usual prompt."""
    rules: tuple[Rule, ...] = ()
    """Settings for single ops."""
    vela_accelerator: str | None = None
    """For ethos-u, the NPU that Vela compiles for. Unset, it is ethos-u55-128."""
    vela_config: str | None = None
    """The path of Vela's configuration file."""
    vela_system_config: str | None = None
    """A System_Config section of Vela's configuration file."""
    vela_memory_mode: str | None = None
    """A Memory_Mode section of Vela's configuration file."""
    profile: Mapping[str, Any] | None = None
    """A copy of the profile that `target` names, made when the recipe is. The recipe then needs no other file."""

    def __post_init__(self) -> None:
        _check_fields(self)
        for name in ("target", "vela_config"):
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        object.__setattr__(self, "profile", profile_copy(self.target, self.profile))
        find_target(self.target, self.profile)
        if not isinstance(self.rules, list | tuple) or not all(isinstance(rule, Rule) for rule in self.rules):
            raise QuantkitError("rules must be a list of rules.")
        object.__setattr__(self, "rules", tuple(self.rules))
        if not isinstance(self.feedback, Mapping) or not all(isinstance(n, str) for n in self.feedback.values()):
            raise QuantkitError("feedback must map the names of outputs to the names of inputs.")
        if not all(isinstance(text, str | None) for text in (self.language, self.prompt)):
            raise QuantkitError("language and prompt must be text.")
        names = [self.cut_at] if isinstance(self.cut_at, str) else self.cut_at
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise QuantkitError("cut_at must be a list of the names of tensors.")
        object.__setattr__(self, "cut_at", tuple(names))
        for name in _BUDGETS:
            if (limit := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked_bytes(name, limit))
        if self.input_range is not None:
            object.__setattr__(self, "input_range", _checked_range(self.input_range))

    def save(self, path: PathLike) -> None:
        """Write it as TOML."""
        with replacing(path) as file:
            file.write(self.to_toml().encode())

    def to_toml(self) -> str:
        """What `save` writes."""
        import tomli_w

        content = {name: value for name, value in asdict(self).items() if value not in (None, {}, ())}
        if self.rules:
            content["rules"] = [_given(rule) for rule in self.rules]
        return tomli_w.dumps({"version": FORMAT_VERSION, **content})

    @classmethod
    def load(cls, path: PathLike) -> "Recipe":
        """Read a TOML file of this version of the format or an earlier one."""
        with open_text(path, f"the recipe {path}") as file:
            text = file.read()
        try:
            content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            hint = " It looks like JSON; docs/migrating.md shows the form." if re.match(r"[\s\[]*\{", text) else ""
            raise QuantkitError(f"The recipe {path} is not valid TOML: {error}.{hint}") from error
        try:
            return cls._parse(content)
        except QuantkitError as error:
            raise QuantkitError(f"In the recipe {path}: {error}") from error

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> "Recipe":
        version = content.pop("version", None)
        rules = content.pop("rules", [])
        if type(version) is not int or version < 1:
            raise QuantkitError(
                f"the version is missing, or not a whole number. Start the file with `version = {FORMAT_VERSION}`."
            )
        if version > FORMAT_VERSION:
            raise QuantkitError("it was written for a newer quantkit. Upgrade.")
        if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
            raise QuantkitError("each rule must start with [[rules]].")
        return cls(**_known(content, cls), rules=tuple(_parse_rule(n, rule) for n, rule in enumerate(rules, start=1)))


def _parse_rule(number: int, table: dict[str, Any]) -> Rule:
    try:
        if stray := table.keys() & {item.name for item in fields(Recipe)} - {item.name for item in fields(Rule)}:
            raise QuantkitError(
                f"{min(stray)} is for the whole model, so it goes before the first [[rules]]. A rule sets a precision."
            )
        return Rule(**_known(table, Rule))
    except QuantkitError as error:
        raise QuantkitError(f"rule {number}: {error}") from error


def _known(table: dict[str, Any], kind: type[Rule | Recipe]) -> dict[str, Any]:
    """The table itself, if each of its keys is a field of that class."""
    names = [item.name for item in fields(kind)]
    for key in table:
        if key not in names:
            raise QuantkitError(f"{key} is not a setting. The nearest are {near_names(key, names)}.")
    return table


def _checked_bytes(name: str, limit: Any) -> int:
    if isinstance(limit, bool) or not isinstance(limit, Real) or not 1 <= float(limit) < 2**63:
        raise QuantkitError(f"{flag(name)} must be a finite number of bytes, more than 0; not {limit!r}.")
    return int(float(limit))


def _checked_range(ends: Any) -> tuple[float, float]:
    try:
        low, high = map(float, () if isinstance(ends, str) else ends)
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not (low <= 0 <= high and 0 < high - low < _MAX_INPUT_SPAN):
        raise QuantkitError(f"input_range must be a minimum and a maximum that include 0, such as 0,255; not {ends!r}.")
    return low, high
