"""Writing a file so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from quantkit.errors import QuantkitError

PathLike: TypeAlias = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """The file that a write would replace. Call it before long work, to fail early."""
    try:
        return _checked_target(path)
    except (OSError, ValueError) as error:
        raise QuantkitError(
            f"Cannot write {path}: {getattr(error, 'strerror', error)}. Choose another path."
        ) from error


def _checked_target(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise QuantkitError(f"Cannot write {path}: it is a folder. Give a file name.")
    if target.exists() and not target.is_file():
        raise QuantkitError(f"Cannot write {path}: it is not an ordinary file. Choose another path.")
    if not target.parent.is_dir():
        raise QuantkitError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise QuantkitError(f"Cannot write {path}: permission denied. Choose another path.")
    return target


@contextmanager
def _draft_file(path: Path) -> Iterator[BinaryIO]:
    """Where the system can, the file gets its name only when it is whole, so that a killed process leaves nothing."""
    with ExitStack() as stack:
        try:
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            nameless = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        except (AttributeError, OSError):
            nameless = None
        with open(path, "x+b") if nameless is None else open(nameless, "r+b") as file:
            yield file
            if nameless is not None:
                _give_name(file, path, descriptors)


def _give_name(file: BinaryIO, path: Path, descriptors: int) -> None:
    try:
        os.link(str(file.fileno()), path, src_dir_fd=descriptors)
    except OSError:  # Some file systems and sandboxes have no links.
        file.seek(0)
        with open(path, "xb") as copy:
            shutil.copyfileobj(file, copy)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has finished without an error."""
    target = check_writable(path)
    draft = target.with_name(f".quantkit-{secrets.token_hex(6)}.tmp")
    try:
        try:
            with _draft_file(draft) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise QuantkitError(f"Cannot write {path}: {error.strerror or error}. Any existing file is intact.") from error
