"""Records from files that each hold a sample."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantkit.data import arrays
from quantkit.data.labels import labels_of_files
from quantkit.data.listing import File, kind_of
from quantkit.data.photo_labels import annotator_for
from quantkit.data.raw import open_raw
from quantkit.data.reading import Reading
from quantkit.data.records import Record, Records, Unreadable

# How many recordings are opened to learn the folder's sample rates. More would only slow the start.
_MAX_FILES_INSPECTED = 200


def read_files(files: Sequence[File], reading: Reading) -> Records:
    """A record for each file, with its label. The files are all of one kind."""
    decode, looks_broken = _decoder(files, reading)

    def decoded(row: int) -> Record:
        try:
            if not os.path.isfile(files[row].path):  # Opening a pipe would hang.
                raise Unreadable("there is no such file")
            return decode(files[row].path)
        except Unreadable as error:
            raise Unreadable(f"{files[row].name} ({error})") from error

    label_of = labels_of_files(files, reading)
    annotate = annotator_for(files, reading)

    def read(row: int) -> Record:
        record = decoded(row)
        photo = record.photo and annotate(row, record.photo)
        return replace(record, label=label_of(row), name=files[row].name, photo=photo)

    if looks_broken is None:
        return Records(len(files), read)
    return Records(len(files), read, lambda row: not os.path.isfile(files[row].path) or looks_broken(files[row].path))


def _decoder(files: Sequence[File], reading: Reading) -> tuple[Callable[[Path], Record], Callable[[Path], bool] | None]:
    """The function that reads such files and, if that is slow, a quick one that tells whether a file may be broken."""
    kind = kind_of(files[0].name)
    if kind == "photos":
        from quantkit.data.photos import photos_for

        photos = photos_for(reading)
        return photos.read, photos.suspect
    if kind == "audio":
        from quantkit.data.audio import audio_for

        some_files = files[:: len(files) // _MAX_FILES_INSPECTED + 1]
        audio = audio_for(reading, [file.path for file in some_files])
        return lambda path: Record(audio.read(path)), audio.suspect
    return lambda path: Record(_array_file(path, reading)), None


def _array_file(path: Path, reading: Reading) -> Any:
    """All that a .npy, .npz or raw file holds."""
    with ExitStack() as files:
        if path.suffix.lower() == ".npy":
            return arrays.whole(arrays.open_npy(path, files))
        if path.suffix.lower() == ".npz":
            return {name: arrays.whole(array) for name, array in arrays.open_npz(path, files).items()}
        values = open_raw(path, reading.port, files, reading.warn).whole()
        return values[0] if len(values) == 1 else values
