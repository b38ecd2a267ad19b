"""Writing a file so that it appears whole or not at all."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from quantkit.errors import QuantkitError

PathLike: TypeAlias = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """The file that a write would replace. Call it before long work, to fail early."""
    try:
        return _checked_target(path)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise QuantkitError(f"Cannot write {path}: {cause}. Choose another path.") from error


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
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its permissions, once the block has finished without an error."""
    target = check_writable(path)
    draft = target.with_name(f".quantkit-{secrets.token_hex(6)}.tmp")
    try:
        try:
            with _draft_file(draft, target) as file:
                yield file
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise QuantkitError(f"Cannot write {path}: {error.strerror or error}. Any existing file is intact.") from error


@contextmanager
def _draft_file(draft: Path, target: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk, named `draft`, when the block ends.

    On Linux it has no name until it is whole, so that a killed process leaves nothing behind.
    """
    with ExitStack() as stack:
        try:
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            nameless = os.open(draft.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        except (AttributeError, OSError):
            nameless = None
        file = stack.enter_context(open(draft if nameless is None else nameless, "x+b"))
        with _written_like(target, file):
            yield file
        if nameless is None:
            return
        try:
            os.link(str(nameless), draft, src_dir_fd=descriptors)
        except OSError:  # Some file systems and sandboxes have no links.
            file.seek(0)
            with open(draft, "xb") as copy, _written_like(target, copy):
                shutil.copyfileobj(file, copy)


@contextmanager
def _written_like(target: Path, file: BinaryIO) -> Iterator[None]:
    """Give the file the target's owner and permissions before it holds anything, and sync it afterwards."""
    if sys.platform != "win32" and target.exists():
        old = target.stat()
        # Only root may give a file away, but a member may still keep its group. Some file systems allow none of this.
        with suppress(OSError):
            os.fchown(file.fileno(), -1, old.st_gid)
            os.fchown(file.fileno(), old.st_uid, -1)
        with suppress(OSError):
            os.fchmod(file.fileno(), old.st_mode & 0o777)
    yield
    file.flush()
    os.fsync(file.fileno())
