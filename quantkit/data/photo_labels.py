"""Matches boxes and masks to photos by name: a COCO file, or a folder of YOLO text files or PNG masks."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.data.categories import CategoryList
from quantkit.data.class_lists import names_in_file, settings_beside
from quantkit.data.coco import read_coco
from quantkit.data.file_labels import FileLabels
from quantkit.data.labels import annotation_path
from quantkit.data.listing import File, kind_of, names_under
from quantkit.data.model_hints import exported_settings
from quantkit.data.reading import Reading
from quantkit.data.yolo import yolo_reader
from quantkit.errors import Kind, QuantkitError, concerning
from quantkit.runtime.annotations import Photo

Annotator = Callable[[int, Photo], Photo]
"""Adds its labels to the photo at a position in the list of files."""

# YOLO's convention is that a photo of nothing needs no file, and its guides advise up to this share of such photos.
_MAX_BACKGROUND_SHARE = 0.1
# This many are always allowed, since in a small set one or two photos already pass that share.
_MIN_BACKGROUND_ALLOWED = 2

_log = logging.getLogger(__name__)


def annotator_for(files: Sequence[File], reading: Reading) -> Annotator:
    """Opens the labels if they are boxes or masks. With other labels, or none, photos stay as they are."""
    path = annotation_path(reading)
    if path is None or not reading.annotated or kind_of(files[0].name) != "photos":
        return lambda row, photo: photo
    if not path.is_dir():
        return _from_coco(path, files, reading)
    names = names_under(path, reading.warn)
    texts = _files_named_alike(files, path, names, ".txt")
    if any(texts):
        _log.info("%d of %d photos have a YOLO file in %s.", sum(map(bool, texts)), len(files), path)
        return _from_yolo(path, files, texts, reading)
    masks = _files_named_alike(files, path, names, ".png")
    if any(masks):
        _log.info("%d of %d photos have a mask in %s.", sum(map(bool, masks)), len(files), path)
        return lambda row, photo: replace(photo, mask=masks[row])
    raise QuantkitError(
        f"{path} has no labels for these photos. Name each YOLO file or mask after its photo: for {files[0].name}, "
        f"{files[0].path.stem}.txt or {files[0].path.stem}.png."
    )


def _files_named_alike(files: Sequence[File], folder: Path, names: list[str], suffix: str) -> list[Path | None]:
    """For each photo, the file in the folder that has its name and this suffix."""
    candidates = [(name[: -len(suffix)], folder / name) for name in names if name.lower().endswith(suffix)]
    by_name = FileLabels(candidates, str(folder))
    found: list[Path | None] = []
    for file, path in zip(files, by_name.find_all(files), strict=True):
        is_the_photo = path is not None and os.path.realpath(path) == os.path.realpath(file.path)
        found.append(None if is_the_photo else path)
    return found


def _from_yolo(folder: Path, files: Sequence[File], texts: list[Path | None], reading: Reading) -> Annotator:
    own_names = folder / "classes.txt"  # Labelling tools save their list of classes under this name.
    has_names = own_names.is_file() and own_names not in texts
    names = names_in_file(own_names) if has_names else {}
    categories = CategoryList(names, reading.classes().names, str(folder))
    options = reading.options
    settings = exported_settings(reading.program) | settings_beside(options.class_names)
    reader = yolo_reader([text for text in texts if text], categories, options.yolo_points, settings)
    if missing := [file.name for file, text in zip(files, texts, strict=True) if text is None]:
        _account_for(missing, len(files), folder, reading)

    def annotate(row: int, photo: Photo) -> Photo:
        if texts[row] is None and options.yolo_missing == "unlabelled":
            return photo
        return replace(photo, objects=reader.objects(texts[row], photo.placement.photo_size, row))

    return annotate


def _account_for(missing: list[str], count: int, folder: Path, reading: Reading) -> None:
    """Say what becomes of the photos that have no YOLO file. If they are many, only the user can know that."""
    meaning = reading.options.yolo_missing
    lack = f"{len(missing)} of {count} photos have no YOLO file"
    if meaning is None and len(missing) > max(_MIN_BACKGROUND_ALLOWED, _MAX_BACKGROUND_SHARE * count):
        raise QuantkitError(
            f"{lack} in {folder}, such as {missing[0]}. So many may be photos of nothing, or photos that nobody "
            "labelled. Give --yolo-missing empty to score them as having no objects, or --yolo-missing unlabelled to "
            "leave them out of the score."
        )
    outcome = "are left out of the score" if meaning == "unlabelled" else "count as having no objects"
    advice = "" if meaning else " If nobody labelled them, give --yolo-missing unlabelled."
    reading.warn(Kind.LABELS, f"{lack}, and {outcome}.{advice}{concerning(missing)}")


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
