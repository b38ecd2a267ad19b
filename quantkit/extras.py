"""Imports the optional packages for text only when they are needed."""

import importlib
from typing import Any

from quantkit.errors import QuantkitError


def language_package(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise QuantkitError(
            f'{purpose} needs the {name} package. From a clone of quantkit: pip install ".[language]"'
        ) from error
