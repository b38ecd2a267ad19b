"""Records from files that each hold a sample."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from quantkit.calibration.data import arrays
from quantkit.calibration.data.labels import labels_of_files
from quantkit.calibration.data.listing import File, kind_of
from quantkit.calibration.data.reading import Reading
from quantkit.calibration.data.records import Record, Records, Unreadable

_FILES_TO_JUDGE_BY = 200


def read_files(files: Sequence[File], reading: Reading) -> Records:
    """The files are all of one kind."""
    decode, suspect = _decoder(files, reading)

    def value(row: int) -> Any:
        try:
            if not os.path.isfile(files[row].path):  # Opening a pipe would hang.
                raise Unreadable("there is no such file")
            return decode(files[row].path)
        except Unreadable as error:
            raise Unreadable(f"{files[row].name} ({error})") from error

    def readable(row: int) -> bool:
        try:
            value(row)
        except Unreadable:
            return False
        return True

    label = labels_of_files(files, reading, readable)
    return Records(
        len(files),
        lambda row: Record(value(row), label(row), files[row].name),
        (lambda row: not os.path.isfile(files[row].path) or suspect(files[row].path)) if suspect else None,
    )


def _decoder(files: Sequence[File], reading: Reading) -> tuple[Callable[[Path], Any], Callable[[Path], bool] | None]:
    kind = kind_of(files[0].name)
    if kind == "photos":
        from quantkit.calibration.data.photos import photos_for

        photos = photos_for(reading)
        return photos.read, photos.suspect
    if kind == "audio":
        from quantkit.calibration.data.audio import audio_for

        audio = audio_for(reading, [file.path for file in files[:: len(files) // _FILES_TO_JUDGE_BY + 1]])
        return audio.read, audio.suspect
    return lambda path: _whole_file(path, reading), None


def _whole_file(path: Path, reading: Reading) -> Any:
    with ExitStack() as files:
        if path.suffix.lower() == ".npy":
            return arrays.whole(arrays.open_npy(path, files))
        if path.suffix.lower() == ".npz":
            return {name: arrays.whole(array) for name, array in arrays.open_npz(path, files).items()}
        values = arrays.open_raw(path, reading.port, files).whole()
        return values[0] if len(values) == 1 else values
