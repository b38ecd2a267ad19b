"""The oldest runtime release that has every op version of a model."""

from quantkit.graph.model import Model

METADATA_NAME = "min_runtime_version"
_PADDED_LENGTH = 16
# The release that introduced version 1, 2, ... of each op.
FIRST_RELEASES: dict[str, str] = {
    "CONV_2D": "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
}


def _number(release: str) -> tuple[int, ...]:
    return (*(int(part) for part in release.split(".") if part.isdecimal()), 0, 0, 0)[:3]


def stamp_min_runtime_version(model: Model) -> None:
    stamped = [
        _number(value.rstrip(b"\0").decode("ascii", "replace"))
        for name, value in model.metadata
        if name == METADATA_NAME
    ]
    needed = []
    for kind, version in {(op.kind, op.version) for op in model.ops() if op.kind != "CUSTOM"}:
        releases = FIRST_RELEASES.get(kind, "").split()
        needed += [_number(release) for release in releases[:version]]
        if version > len(releases):  # An op that this table does not know: the file's own claim is the best there is.
            needed += stamped
    value = ".".join(map(str, max(needed, default=(1, 5, 0)))).encode().ljust(_PADDED_LENGTH, b"\0")
    model.metadata = [(METADATA_NAME, value), *(entry for entry in model.metadata if entry[0] != METADATA_NAME)]
