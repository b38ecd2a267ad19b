"""What every result can do."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar


class Result:
    notebook_view: ClassVar[Callable[[Any], str] | None] = None
    """Draws a result as HTML. The report is built on the results, so `api.py` passes it in from above."""

    def to_dict(self) -> dict[str, Any]:
        """The public fields as plain data, which is what `--json` prints."""
        return _plain(self)

    def _repr_html_(self) -> str | None:
        return Result.notebook_view(self) if Result.notebook_view else None


def _plain(value: Any) -> Any:
    """Dataclasses become dicts of their public fields."""
    if is_dataclass(value):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value) if not item.name.startswith("_")}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
