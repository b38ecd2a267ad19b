"""What every result can do."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar

from quantkit.errors import Notice


class Result:
    notebook_view: ClassVar[Callable[[Any], str] | None] = None
    """Draws a result as HTML. The report is built on the results, so `api.py` passes it in from above."""

    def to_dict(self) -> dict[str, Any]:
        """The public fields as plain data, which is what `--json` prints."""
        return _plain(self)

    def _repr_html_(self) -> str | None:
        return Result.notebook_view(self) if Result.notebook_view else None


class Warned(Result):
    warnings: tuple[Notice, ...]

    @property
    def warning_kinds(self) -> tuple[str, ...]:
        """The [kind](#kinds-of-warning) of each warning, in the same order. The JSON has it too."""
        return tuple(warning.kind.value for warning in self.warnings)


def _plain(value: Any) -> Any:
    """Dataclasses become dicts of their public fields."""
    if is_dataclass(value):
        names = [item.name for item in fields(value) if not item.name.startswith("_")]
        names += ["warning_kinds"] if isinstance(value, Warned) else []
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, Notice):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
