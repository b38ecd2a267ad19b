"""Finds the targets, judges and metrics, each of which is a file that no list names."""

import importlib
import pkgutil
from typing import Any


def defined_in(package: str, name: str) -> list[Any]:
    """What each of a package's modules defines under this name, in the order of the modules' names."""
    folders = importlib.import_module(package).__path__
    modules = (importlib.import_module(f"{package}.{found.name}") for found in pkgutil.iter_modules(folders))
    return [getattr(module, name) for module in modules if hasattr(module, name)]
