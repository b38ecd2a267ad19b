"""The settings that Ultralytics appends to a model that it exports: `names`, `task`, `kpt_shape` and others."""

import ast
import json
from contextlib import suppress
from typing import Any

from quantkit.runtime.program import Program

# Older releases wrote a Python dict, which is parsed as a literal and never run.
_OLDER_FILES = ("temp_meta.txt", "meta.txt")
_DAMAGE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def exported_settings(program: Program) -> dict[str, Any]:
    """Empty if the model has none, or if they are damaged."""
    for name, content in program.attachments:
        settings = None
        with suppress(*_DAMAGE):
            if name == "metadata.json":
                settings = json.loads(content)
            elif name in _OLDER_FILES:
                settings = ast.literal_eval(content.decode())
        if isinstance(settings, dict) and "names" in settings:
            return settings
    return {}
