"""Matches boxes and masks to photos by name: a COCO file, or a folder of YOLO text files or PNG masks."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.calibration.annotations import Photo
from quantkit.calibration.data.categories import CategoryList
from quantkit.calibration.data.classes import read_classes
from quantkit.calibration.data.coco import read_coco
from quantkit.calibration.data.file_labels import FileLabels
from quantkit.calibration.data.labels import annotation_path
from quantkit.calibration.data.listing import File, kind_of, names_under
from quantkit.calibration.data.reading import Reading
from quantkit.calibration.data.yolo import read_objects
from quantkit.errors import QuantkitError

Annotator = Callable[[int, Photo], Photo]
"""Adds its labels to the photo at a position in the list of files."""

_log = logging.getLogger(__name__)


def annotator_for(files: Sequence[File], reading: Reading) -> Annotator:
    """Opens the labels if they are boxes or masks. With other labels, or none, photos stay as they are."""
    path = annotation_path(reading)
    if path is None or not reading.annotated or kind_of(files[0].name) != "photos":
        return lambda row, photo: photo
    if not path.is_dir():
        return _from_coco(path, files, reading)
    names = names_under(path, reading.warn)
    texts = _namesakes(files, path, names, ".txt")
    if any(texts):
        _log.info("%d of %d photos have a YOLO file in %s.", sum(map(bool, texts)), len(files), path)
        return _from_yolo(path, texts, reading)
    masks = _namesakes(files, path, names, ".png")
    if any(masks):
        _log.info("%d of %d photos have a mask in %s.", sum(map(bool, masks)), len(files), path)
        return lambda row, photo: replace(photo, mask=masks[row])
    raise QuantkitError(
        f"{path} has no labels for these photos. Name each YOLO file or mask after its photo: for {files[0].name}, "
        f"{files[0].path.stem}.txt or {files[0].path.stem}.png."
    )


def _namesakes(files: Sequence[File], folder: Path, names: list[str], suffix: str) -> list[Path | None]:
    """For each photo, the file in the folder that has its name and this suffix."""
    candidates = [(name[: -len(suffix)], folder / name) for name in names if name.lower().endswith(suffix)]
    by_name = FileLabels(candidates, str(folder))
    found: list[Path | None] = []
    for file, path in zip(files, by_name.find_all(files), strict=True):
        is_the_photo = path is not None and os.path.realpath(path) == os.path.realpath(file.path)
        found.append(None if is_the_photo else path)
    return found


def _from_yolo(folder: Path, texts: list[Path | None], reading: Reading) -> Annotator:
    own_names = folder / "classes.txt"  # Labelling tools save their list of classes under this name.
    has_names = own_names.is_file() and own_names not in texts
    names = read_classes(own_names, None, reading.warn).names if has_names else {}
    categories = CategoryList(names, reading.classes().names, str(folder))

    def annotate(row: int, photo: Photo) -> Photo:
        return replace(photo, objects=read_objects(texts[row], photo.placement.photo_size, row, categories))

    return annotate


def _from_coco(path: Path, files: Sequence[File], reading: Reading) -> Annotator:
    images = read_coco(path, reading.classes().names)
    by_name = FileLabels(((image.file_name, image) for image in images), str(path))
    found = by_name.find_all(files)
    if not any(found):
        raise QuantkitError(f"{path} names none of the photos, such as {files[0].name}. Give their own labels.")
    _log.info("%d of %d photos are in %s.", sum(map(bool, found)), len(files), path)

    def annotate(row: int, photo: Photo) -> Photo:
        if found[row] is None:
            return photo
        return replace(photo, objects=found[row].objects_at(photo.placement.photo_size))

    return annotate
