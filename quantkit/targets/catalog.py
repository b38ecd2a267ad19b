"""Finds the targets that this folder holds, and the one that a user asks for."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from quantkit import targets
from quantkit.discovery import defined_in
from quantkit.errors import QuantkitError, listed
from quantkit.spelling import flag
from quantkit.targets.profiled import profiled_target
from quantkit.targets.profiles import parse_profile, read_profile
from quantkit.targets.target import Target

# In a recipe's copy of a profile, the key that says which file it is a copy of.
_SOURCE_KEY = "file"


class TargetSettings(Protocol):
    """The part of a recipe that chooses a target. It also has a field for each of the targets' options."""

    @property
    def target(self) -> str: ...

    @property
    def profile(self) -> Mapping[str, Any] | None: ...


@cache
def _module_targets() -> dict[str, Target]:
    """The `TARGET` of each module in this folder that defines one."""
    return {target.name: target for target in defined_in(targets.__name__, "TARGET")}


@cache
def builtin_targets() -> dict[str, Target]:
    """The targets of this folder's modules and profiles, by name."""
    paths = sorted(path for folder in targets.__path__ for path in Path(folder).glob("*.toml"))
    profiled = [_from_profile(read_profile(path), str(path)) for path in paths]
    return _module_targets() | {target.name: target for target in profiled}


def _from_profile(table: Mapping[str, Any], path: str) -> Target:
    settings = {key: value for key, value in table.items() if key != _SOURCE_KEY}
    profile = parse_profile(settings, path)
    return profiled_target(profile, _module_targets()[profile.runtime])


def alternatives() -> list[Target]:
    """The targets to suggest when another refuses a model. Nobody can be told to use an accelerator they lack."""
    return [target for target in builtin_targets().values() if target.accelerated is None]


def is_profile_path(text: object) -> bool:
    """Whether `--target TEXT` names a file."""
    return isinstance(text, str) and text.lower().endswith(".toml")


def profile_copy(text: str, held: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
    """The contents of the profile that `--target TEXT` names, for a recipe to keep. None for a built-in target.

    A copy that the recipe already holds of that file wins, so a saved recipe gives the same result when the file
    has changed or is gone.
    """
    if not is_profile_path(text):
        return None
    if held is not None and not isinstance(held, Mapping):
        raise QuantkitError("profile must be a table. To name a profile's file, give its path as the target.")
    if held is None or held.get(_SOURCE_KEY, text) != text:
        held = read_profile(text)
    return {**held, _SOURCE_KEY: text}


def find_target(text: str, held: Mapping[str, Any] | None = None) -> Target:
    """The target that `--target TEXT` means: a name, or the path of a profile, of which `held` may be a copy."""
    profile = profile_copy(text, held)
    if profile is not None:
        return _from_profile(profile, text)
    if not isinstance(text, str) or text not in builtin_targets():
        raise QuantkitError(f"target must be one of {listed(builtin_targets())} or a .toml profile, not {text!r}.")
    return builtin_targets()[text]


def option_owners() -> dict[str, str]:
    """For each option that only one target reads, that target's name."""
    return {option: target.name for target in builtin_targets().values() for option in target.options}


def target_of(recipe: TargetSettings) -> Target:
    """The target that a recipe is for, with the recipe's values for its options."""
    target = find_target(recipe.target, recipe.profile)
    options = {name: value for name in option_owners() if (value := getattr(recipe, name)) is not None}
    for name in options:
        if name not in target.options:
            raise QuantkitError(f"{flag(name)} does nothing for {target.name}. Add --target {option_owners()[name]}.")
    return target.configure(target, options) if options else target
