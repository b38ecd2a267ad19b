"""Reads target profiles: TOML files that say which ops, precisions, weights and ranks an accelerator takes."""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError, listed, near_names
from quantkit.files import PathLike, open_text
from quantkit.graph.codes import OP_CODES
from quantkit.ops.releases import Release, parse_release
from quantkit.ops.spec import RUNTIME_LETTERS
from quantkit.passes.inlining import COMPOSITE

PROFILE_VERSION = 1
_CHOICES: dict[str, tuple[Any, ...]] = {
    "precisions": ("int8", "int16", "float"),
    "weight_bits": (8, 4, 2),
    "granularity": ("channel", "tensor", "block"),
}
_SWITCHES = ("dynamic_shapes", "fused_activations", "constant_inputs")
_OWN_KEYS = (
    *("version", "name", "runtime", "ops", "custom_ops", "composites", "limits"),
    *("max_partitions", "release", "decoder_scheme", "note"),
)
_DECODER_SCHEMES = ("int16", "mixed", "dynamic")


@dataclass(frozen=True)
class Limits:
    """What the accelerator demands of an op. The fields are the profile's keys, and None means no limit."""

    precisions: tuple[str, ...] = ("int8",)
    weight_bits: tuple[int, ...] = (8,)
    granularity: tuple[str, ...] = ("channel", "tensor")
    max_rank: int | None = None
    max_inner_rank: int | None = None
    """The rank that is left once leading axes of size 1 are dropped."""
    max_elements: int | None = None
    dynamic_shapes: bool = False
    fused_activations: bool = True
    constant_inputs: bool = True
    """If not, the only constant that an op may read is one of zeros, beside a single other input."""
    max_version: int | None = None
    """Unlike the other limits, this one does not send an op to the CPU: the compiler refuses the whole file."""


_LIMIT_KEYS = tuple(item.name for item in fields(Limits))


@dataclass(frozen=True)
class Profile:
    """An accelerator beside a CPU."""

    name: str
    runtime: str
    """What runs on the CPU."""
    ops: Mapping[str, Limits]
    """By op type. Any other op falls back to the CPU."""
    composites: tuple[str, ...]
    """The names of those that it takes, with the limits of STABLEHLO_COMPOSITE."""
    decoder_scheme: str
    """What a language model gets in place of int8."""
    max_partitions: int | None
    release: Release | None
    """That of the TFLite which its compiler reads files with."""
    note: str
    """Shown with every result."""


def read_profile(path: PathLike) -> dict[str, Any]:
    """The file's table, not yet checked."""
    try:
        with open_text(path, f"the target profile {path}") as file:
            return tomllib.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise QuantkitError(f"The target profile {path} is not valid TOML: {error}.") from error


def parse_profile(table: Mapping[str, Any], path: str) -> Profile:
    """Check a profile's table. The path is for messages, and gives the default name."""
    try:
        return _parse(table, Path(path).stem)
    except QuantkitError as error:
        raise QuantkitError(f"In the target profile {path}: {error}") from error


def _parse(table: Mapping[str, Any], default_name: str) -> Profile:
    version = _count("version", table.get("version", PROFILE_VERSION))
    if version > PROFILE_VERSION:
        raise QuantkitError("it was written for a newer quantkit. Upgrade.")
    _check_keys(table, (*_OWN_KEYS, *_LIMIT_KEYS))
    runtime = _text("runtime", table.get("runtime", "litert"))
    if runtime not in RUNTIME_LETTERS.values():
        raise QuantkitError(f"runtime must be one of {listed(RUNTIME_LETTERS.values())}, not {runtime!r}.")
    decoder_scheme = _text("decoder_scheme", table.get("decoder_scheme", ""))
    if decoder_scheme not in ("", *_DECODER_SCHEMES):
        raise QuantkitError(f"decoder_scheme must be one of {listed(_DECODER_SCHEMES)}, not {decoder_scheme!r}.")
    return Profile(
        name=_text("name", table.get("name") or default_name),
        runtime=runtime,
        ops=_op_limits(table),
        composites=tuple(_names("composites", table.get("composites", []))),
        decoder_scheme=decoder_scheme,
        max_partitions=_count("max_partitions", table["max_partitions"]) if "max_partitions" in table else None,
        release=_release(table["release"]) if "release" in table else None,
        note=_text("note", table.get("note", "")),
    )


def _op_limits(table: Mapping[str, Any]) -> dict[str, Limits]:
    """Each listed op has the profile's limits, changed by its own [limits.OP] table."""
    builtins = _names("ops", table.get("ops", []))
    if not builtins:
        raise QuantkitError('it lists no op. Add a line such as ops = ["CONV_2D", "ADD"] before the first table.')
    for name in builtins:
        if name not in OP_CODES:
            raise QuantkitError(f"{name} is not a builtin op. The nearest are {near_names(name.upper(), OP_CODES)}.")
    builtins = [*builtins, *[COMPOSITE] * bool(table.get("composites"))]
    common = _changed(Limits(), table)
    ops = dict.fromkeys([*builtins, *_names("custom_ops", table.get("custom_ops", []))], common)

    exceptions = table.get("limits", {})
    if not isinstance(exceptions, dict) or not all(isinstance(own, dict) for own in exceptions.values()):
        raise QuantkitError("an op's own limits go in a table such as [limits.CONV_2D].")
    for name, own in exceptions.items():
        if name not in ops:
            raise QuantkitError(f"[limits.{name}] is for an op that is not in ops. Add it there.")
        _check_keys(own, _LIMIT_KEYS, f" of [limits.{name}]")
        ops[name] = _changed(common, own)
    return ops


def _changed(limits: Limits, table: Mapping[str, Any]) -> Limits:
    changes = {key: _limit(key, value) for key, value in table.items() if key in _LIMIT_KEYS}
    return replace(limits, **changes)


def _limit(key: str, value: Any) -> Any:
    if key in _CHOICES:
        return _choices(key, value)
    if key not in _SWITCHES:
        return _count(key, value)
    if not isinstance(value, bool):
        raise QuantkitError(f"{key} must be true or false, not {value!r}.")
    return value


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str = "") -> None:
    for key in table:
        if key not in known:
            raise QuantkitError(f"{key} is not a setting{where}. The nearest are {near_names(key, known)}.")


def _choices(key: str, value: Any) -> tuple[Any, ...]:
    """A single value stands for a list of one."""
    values = tuple(value) if isinstance(value, list) else (value,)
    if not values or not all(item in _CHOICES[key] for item in values):
        raise QuantkitError(f"{key} must list one or more of {listed(_CHOICES[key])}, not {value!r}.")
    return values


def _count(key: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise QuantkitError(f"{key} must be a whole number, 1 or more, not {value!r}.")
    return value


def _release(value: Any) -> Release:
    """It must be text, since TOML would read 2.10 as 2.1."""
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){1,2}", value):
        raise QuantkitError(f'release must be a TFLite version in quotes, such as "2.6", not {value!r}.')
    return parse_release(value)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise QuantkitError(f"{key} must be text, not {value!r}.")
    return value


def _names(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise QuantkitError(f"{key} must be a list of op types in quotes, not {value!r}.")
    return value
