"""Writing a file so that it appears whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from quantkit.calibration.errors import QuantkitError

PathLike: TypeAlias = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """The file that a write would replace. Call it before long work, to fail early."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise QuantkitError(f"Cannot write {path}: it is a folder. Give a file name.")
    if target.exists() and not target.is_file():
        raise QuantkitError(f"Cannot write {path}: it is not an ordinary file. Choose another path.")
    if not target.parent.is_dir():
        raise QuantkitError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise QuantkitError(f"Cannot write {path}: permission denied. Choose another path.")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has finished without an error."""
    target = check_writable(path)
    draft = target.with_name(f".quantkit-{secrets.token_hex(6)}.tmp")
    try:
        try:
            with open(draft, "x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise QuantkitError(f"Cannot write {path}: {error.strerror or error}. Any existing file is intact.") from error
