"""Finds the sample files in a folder or a list, in an order that is the same on every machine."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.names import unquoted
from quantkit.errors import Kind, QuantkitError, Warn, concerning, listed
from quantkit.files import check_decoded, lines_of

KINDS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp"), "photos"),
    **dict.fromkeys((".wav", ".flac"), "audio"),
    **dict.fromkeys((".npy", ".npz", ".bin", ".raw"), "arrays"),
}
LIST_SUFFIXES = (".txt", ".lst", ".list", ".dat", ".data", "")
"""A file with one of these holds a list of paths or a table."""
_OTHER_MEDIA = (".avif", ".gif", ".heic", ".heif", ".tif", ".tiff", ".aac", ".m4a", ".mp3", ".ogg", ".opus")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# A text file that names no sample file this far down is a table, which may be huge.
_MAX_LINES_BEFORE_A_PATH = 100
_COMMENT = re.compile(r"\s+#.*")


@dataclass(frozen=True, slots=True)
class File:
    """A sample file, found in a folder or a list."""

    root: Path
    name: str
    """Its path from the root, as messages show it."""

    @property
    def path(self) -> Path:
        return self.root / self.name


def kind_of(name: str) -> str | None:
    """Whether a file holds photos, audio or arrays, by its suffix. None if it holds no samples."""
    return KINDS.get(os.path.splitext(name)[1].lower())


def is_system_file(name: str) -> bool:
    """Whether a file or folder is one that a desktop or a network drive leaves behind."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def in_folder(root: Path, labels: Path | None, warn: Warn, only: str | None = None) -> list[File]:
    """The sample files in a folder and its subfolders, or `only` one kind. `labels` is a file or folder to omit."""
    names = [name for name in names_under(root, warn) if only is None or kind_of(name) in (only, None)]
    if labels is not None:
        names = _without_labels(names, root, labels)
    if other := [name for name in names if name.lower().endswith(_OTHER_MEDIA)]:
        warn(Kind.LEFT_OUT, f"{len(other)} file(s) are in a format that is not read.{concerning(other)}")
    files = of_one_kind([File(root, name) for name in names if kind_of(name)], str(root), warn)
    if not files:
        raise QuantkitError(
            f"The folder {root} holds no samples{f', only {listed(names, 3)}' if names else ''}. Give one with "
            "JPEG, PNG, BMP, WebP, WAV, FLAC, .npy, .npz or .bin files, or name a CSV file itself."
        )
    return files


def _without_labels(names: list[str], root: Path, labels: Path) -> list[str]:
    """Labels that are kept among the samples are not samples, even if they are PNG or .npy files."""
    root = root.resolve()
    labels = labels.resolve()
    if labels == root:  # A PNG beside a photo of the same name is that photo's mask.
        photos = {name.rpartition(".")[0] for name in names if kind_of(name) and not name.lower().endswith(".png")}
        return [name for name in names if not (name.lower().endswith(".png") and name.rpartition(".")[0] in photos)]
    if root not in labels.parents:
        return names
    return [name for name in names if not (root / name).is_relative_to(labels)]


def names_under(root: Path, warn: Warn) -> list[str]:
    """The path from `root` of every file in it and in its subfolders."""
    return list(_walk(root, "", {root.resolve()}, warn))


def _walk(folder: Path, prefix: str, above: set[Path], warn: Warn) -> Iterator[str]:
    """Links are followed, except to a folder `above`, which would loop."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: unicodedata.normalize("NFC", entry.name))
    except OSError as error:
        warn(Kind.LEFT_OUT, f"A folder was left out: {error.strerror}.{concerning([str(folder)])}")
        return
    for entry in entries:
        if is_system_file(entry.name):
            continue
        if not os.path.isdir(entry):
            yield prefix + entry.name
        elif (target := Path(entry).resolve()) not in above:
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {target}, warn)


def of_one_kind(files: Sequence[File], source: str, warn: Warn) -> list[File]:
    """The files of the most common kind, which has to outnumber the next by two to one."""
    counts = Counter(kind_of(file.name) for file in files).most_common()
    if len(counts) < 2:
        return list(files)
    kind, most = counts[0]
    other_kind, next_most = counts[1]
    if most < 2 * next_most:
        raise QuantkitError(
            f"{source} mixes {kind} ({most} files) and {other_kind} ({next_most}). Keep each kind in its own folder."
        )
    others = [file.name for file in files if kind_of(file.name) != kind]
    warn(Kind.LEFT_OUT, f"{len(others)} file(s) are not {kind} and were left out.{concerning(others)}")
    return [file for file in files if kind_of(file.name) == kind]


def in_list(path: Path, warn: Warn) -> list[File]:
    """The files that a text file names, one per line. Empty if it is no such list."""
    names: list[str] = []
    others: list[str] = []
    for line in lines_of(path, errors="replace"):  # It may be a table of numbers, in any code page.
        name = _path_on(line, path.parent)
        if not name:
            continue
        if not kind_of(name):
            others.append(name)
            if len(others) > _MAX_LINES_BEFORE_A_PATH and not names:
                return []
            continue
        check_decoded(name, path)
        name = name.replace("\\", "/")
        if "\0" not in name and not is_system_file(name.rpartition("/")[2]):
            names.append(os.path.expanduser(name))
    if not names:
        return []
    if others:
        text = f"{len(others)} line(s) of the list name no sample file and were left out.{concerning(others)}"
        warn(Kind.LEFT_OUT, text)
    for root in (path.parent, Path()):
        if any(os.path.exists(root / name) for name in names):
            return of_one_kind([File(root, name) for name in names], str(path), warn)
    raise QuantkitError(
        f"None of the files in {path} exists, such as {names[0]}. Write one path on each line, starting from the "
        "list's folder or the current one."
    )


def _path_on(line: str, folder: Path) -> str:
    """What a line of a list holds, without quotes or a comment. A # starts no comment if a file has that name."""
    name = os.fsdecode(unquoted(line).encode())  # The file system may spell names in another encoding.
    if name.startswith("#") and not os.path.exists(folder / name):
        return ""
    return name if kind_of(name) else unquoted(_COMMENT.sub("", name))
