"""Finds the targets that this folder holds, and the one that a user asks for."""

import importlib
import pkgutil
from functools import cache
from typing import Protocol

from quantkit import targets
from quantkit.errors import QuantkitError, listed
from quantkit.targets.micro import MICRO_OPS as MICRO_OPS
from quantkit.targets.target import Target as Target


class TargetSettings(Protocol):
    """The part of a recipe that chooses a target."""

    @property
    def target(self) -> str: ...


@cache
def builtin_targets() -> dict[str, Target]:
    """The `TARGET` of each module in this folder that defines one, by name."""
    found: list[Target] = []
    for entry in pkgutil.iter_modules(targets.__path__):
        module = importlib.import_module(f"{targets.__name__}.{entry.name}")
        if hasattr(module, "TARGET"):
            found.append(module.TARGET)
    return {target.name: target for target in found}


def alternatives() -> list[Target]:
    """The targets to suggest when another refuses a model. Nobody can be told to use an accelerator they lack."""
    return [target for target in builtin_targets().values() if target.accelerated is None]


def find_target(text: str) -> Target:
    """The target that `--target TEXT` means."""
    if not isinstance(text, str) or text not in builtin_targets():
        raise QuantkitError(f"target must be one of {listed(builtin_targets())}, not {text!r}.")
    return builtin_targets()[text]


def target_of(recipe: TargetSettings) -> Target:
    """The target that a recipe is for."""
    return find_target(recipe.target)


TARGETS = {
    name: importlib.import_module(f"quantkit.targets.{name.replace('-', '_')}").TARGET
    for name in ("litert", "tflite-runtime", "micro", "ethos-u")
}
