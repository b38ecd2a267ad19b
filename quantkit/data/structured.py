"""YAML and JSON files of settings, read as plain data."""

import json
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.files import PathLike, lines_of

YAML_SUFFIXES = (".yaml", ".yml")


def read_structured(source: PathLike | bytes, title: str, is_json: bool = False) -> Any:
    """A file, or its content. `title` says in a message what could not be read."""
    import yaml

    text = "".join(lines_of(source))
    try:
        # BaseLoader builds only text, lists and dicts. So nothing is run, and the classes `no` and `007` stay as typed.
        return json.loads(text) if is_json else yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise QuantkitError(f"Cannot read {title}: {cause}") from error
