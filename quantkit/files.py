"""Reads text files, and writes files so that they appear whole and together, or not at all."""

import io
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, TypeAlias

from quantkit.errors import QuantkitError

PathLike: TypeAlias = str | os.PathLike[str]

# How much of a line is quoted on each side of a byte that cannot be decoded.
_QUOTED_BYTES = 20


@contextmanager
def open_text(source: PathLike | bytes, title: str = "", errors: str = "strict") -> Iterator[TextIO]:
    """A file, or its content, in UTF-8, UTF-16 or UTF-32, decoded as `json.loads` would. `title` is for messages.

    A legacy code page is not guessed, since short files fit several. A reader that needs only the ASCII in a file, such
    as its numbers, passes errors="replace" and so reads those files too.
    """
    title = title or str(source)
    try:
        with io.BufferedReader(io.BytesIO(source)) if isinstance(source, bytes) else open(source, "rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)
    except OSError as error:
        raise QuantkitError(f"Cannot read {title}: {error.strerror or error}. Check the path.") from error
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - _QUOTED_BYTES, 0) : error.end + _QUOTED_BYTES]
        raise _not_unicode(title, nearby.decode(error.encoding, "replace")) from error


def lines_of(source: PathLike | bytes, errors: str = "strict") -> Iterator[str]:
    """The lines of `open_text`, without the byte order marks that are left where files were concatenated."""
    with open_text(source, errors=errors) as text:
        for line in text:
            yield line.lstrip("\N{BYTE ORDER MARK}")


def check_decoded(text: str, path: PathLike) -> None:
    """Refuse a name that was read with errors="replace" and lost a letter, since it would match nothing."""
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise _not_unicode(str(path), text)


def _not_unicode(title: str, excerpt: str) -> QuantkitError:
    return QuantkitError(
        f"Cannot read {title}: the text {excerpt!r} is not in UTF-8, UTF-16 or UTF-32. Save the file as UTF-8, which "
        'Excel calls "CSV UTF-8".'
    )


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


@dataclass
class _Draft:
    """The new content of a file. On Linux it has no name until it is needed, so a killed process leaves nothing."""

    path: PathLike
    """As the user gave it."""
    target: Path
    name: Path
    """Where it waits to take the target's place."""
    file: BinaryIO
    is_nameless: bool

    def give_name(self) -> None:
        if self.is_nameless:
            _link(self.file, self.name, self.target)
        self.file.close()  # Windows renames no open file.


_drafts: ContextVar[list[_Draft] | None] = ContextVar("drafts", default=None)


@contextmanager
def together() -> Iterator[list[_Draft]]:
    """The files that are written inside the block take their places when it ends: all of them, or none."""
    outer = _drafts.get()
    drafts: list[_Draft] = []
    token = _drafts.set(drafts)
    try:
        yield drafts
        if outer is None:
            _put_in_place(drafts)
        else:  # They wait for the files of the enclosing block.
            outer += drafts
            drafts.clear()
    finally:
        _drafts.reset(token)
        for draft in drafts:
            _discard(draft)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its permissions, once the block has finished without an error."""
    target = check_writable(path)
    with together() as drafts, _explained(path):
        draft = _new_draft(path, target)
        drafts.append(draft)
        with _written_like(target, draft.file):
            yield draft.file


@contextmanager
def _explained(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantkitError(f"Cannot write {path}: {error.strerror or error}. Any existing file is intact.") from error


def _spare_name(target: Path) -> Path:
    return target.with_name(f".quantkit-{secrets.token_hex(6)}.tmp")


def _new_draft(path: PathLike, target: Path) -> _Draft:
    name = _spare_name(target)
    try:
        nameless = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    except (AttributeError, OSError):
        nameless = None
    file = open(name if nameless is None else nameless, "x+b")  # noqa: SIM115
    return _Draft(path, target, name, file, nameless is not None)


def _discard(draft: _Draft) -> None:
    with suppress(OSError):  # Closing tries again to write what did not fit.
        draft.file.close()
    draft.name.unlink(missing_ok=True)


def _link(file: BinaryIO, name: Path, target: Path) -> None:
    try:
        with ExitStack() as stack:
            descriptors = os.open("/proc/self/fd", os.O_RDONLY)
            stack.callback(os.close, descriptors)
            os.link(str(file.fileno()), name, src_dir_fd=descriptors)
    except OSError:  # Some file systems and sandboxes have no links.
        file.seek(0)
        with open(name, "xb") as copy, _written_like(target, copy):
            shutil.copyfileobj(file, copy)


def _put_in_place(drafts: list[_Draft]) -> None:
    """All that needs room on the disk comes first. If a renaming still fails, those before it are undone."""
    with ExitStack() as cleanup, ExitStack() as undo:
        former: dict[Path, Path] = {}
        for draft in drafts:
            with _explained(draft.path):
                draft.give_name()
                if draft is not drafts[-1] and draft.target.exists():
                    former[draft.target] = _spare_name(draft.target)
                    cleanup.callback(former[draft.target].unlink, missing_ok=True)
                    _keep(draft.target, former[draft.target])
        for draft in drafts:
            with _explained(draft.path):
                os.replace(draft.name, draft.target)
            if draft.target in former:
                undo.callback(os.replace, former[draft.target], draft.target)
            elif draft is not drafts[-1]:
                undo.callback(draft.target.unlink)
        undo.pop_all()


def _keep(target: Path, name: Path) -> None:
    try:
        os.link(target, name)
    except OSError:
        shutil.copy2(target, name)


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
