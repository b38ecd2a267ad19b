"""A sweep's folder. The user did not choose its files' names, so it replaces only those that it wrote itself."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.files import PathLike, check_writable, replacing, together

RECORD = "quantkit-sweep.json"
"""Has the SHA-256 of each file that a sweep wrote beside it."""


def file_names(model: object, row: str) -> tuple[str, str]:
    """Of a row's file and its recipe. `model` is the float model's path, or its bytes."""
    path = Path(os.path.abspath(model)) if isinstance(model, str | os.PathLike) else Path("model")
    suffix = path.suffix if path.suffix in (".litertlm", ".task") else ".tflite"
    return f"{path.stem}.{row}{suffix}", f"{path.stem}.{row}.recipe.toml"


def check_folder(folder: PathLike, names: Iterable[str]) -> dict[str, str]:
    """Refuse a folder in which these files cannot be written without a loss. Returns its record."""
    path = Path(folder)
    if not os.path.isdir(path):
        if os.path.lexists(path) or not os.fspath(folder):
            raise QuantkitError(f"Cannot write into {folder}: it is not a folder. Choose another path.")
        check_writable(path)
        return {}
    record = _record_in(path)
    for name in names:
        check_writable(path / name)
        if os.path.lexists(path / name) and _digest(path / name) != record.get(name, ""):
            raise _not_ours(path / name)
    return record


def write_folder(folder: PathLike, files: Mapping[str, bytes | mmap.mmap]) -> None:
    """By their names. The folder is made if its parent exists, and other files in it stay as they are."""
    record = check_folder(folder, files)
    record |= {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError as error:
        raise QuantkitError(f"Cannot make the folder {folder}: {error.strerror}. Choose another path.") from error
    with together():
        for name, content in {**files, RECORD: json.dumps({"sha256": record}, indent=1).encode()}.items():
            with replacing(Path(folder, name)) as file:
                file.write(content)


def _record_in(folder: Path) -> dict[str, str]:
    if not os.path.lexists(path := folder / RECORD):
        return {}
    with suppress(OSError, ValueError, TypeError, KeyError):
        return dict(json.loads(check_writable(path).read_bytes())["sha256"])
    raise _not_ours(path)


def _digest(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _not_ours(path: Path) -> QuantkitError:
    return QuantkitError(f"The sweep would overwrite {path}, which is not as a sweep left it. Choose another folder.")
