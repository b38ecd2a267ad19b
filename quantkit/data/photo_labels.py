"""Matches boxes and masks to photos by name: a COCO file, a folder of YOLO text files or PNG masks, or a data.yaml."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from quantkit.data.categories import CategoryList
from quantkit.data.class_lists import names_in_file, settings_beside
from quantkit.data.coco import read_coco
from quantkit.data.data_yaml import DataSet, label_files, usual_label_file
from quantkit.data.file_labels import FileLabels
from quantkit.data.labels import annotation_path
from quantkit.data.listing import File, kind_of, names_under
from quantkit.data.reading import Reading
from quantkit.data.ultralytics import export_of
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
    if not reading.annotated or kind_of(files[0].name) != "photos":
        return _unlabelled
    if reading.data_set and reading.options.labels is None and not reading.is_classifier:
        return _from_data_set(reading.data_set, files, reading)
    if path is None:
        return _unlabelled
    if not path.is_dir():
        return _from_coco(path, files, reading)
    names = names_under(path, reading.warn)
    texts = _files_named_alike(files, path, names, ".txt")
    if any(texts):
        _log.info("%d of %d photos have a YOLO file in %s.", sum(map(bool, texts)), len(files), path)
        return _from_folder(path, files, texts, reading)
    masks = _files_named_alike(files, path, names, ".png")
    if any(masks):
        _log.info("%d of %d photos have a mask in %s.", sum(map(bool, masks)), len(files), path)
        return lambda row, photo: replace(photo, mask=masks[row])
    raise QuantkitError(
        f"{path} has no labels for these photos. Name each YOLO file or mask after its photo: for {files[0].name}, "
        f"{files[0].path.stem}.txt or {files[0].path.stem}.png."
    )


def _unlabelled(row: int, photo: Photo) -> Photo:
    return photo


def _files_named_alike(files: Sequence[File], folder: Path, names: list[str], suffix: str) -> list[Path | None]:
    """For each photo, the file in the folder that has its name and this suffix."""
    candidates = [(name[: -len(suffix)], folder / name) for name in names if name.lower().endswith(suffix)]
    by_name = FileLabels(candidates, str(folder))
    found: list[Path | None] = []
    for file, path in zip(files, by_name.find_all(files), strict=True):
        is_the_photo = path is not None and os.path.realpath(path) == os.path.realpath(file.path)
        found.append(None if is_the_photo else path)
    return found


def _from_folder(folder: Path, files: Sequence[File], texts: list[Path | None], reading: Reading) -> Annotator:
    own_names = folder / "classes.txt"  # Labelling tools save their list of classes under this name.
    has_names = own_names.is_file() and own_names not in texts
    names = names_in_file(own_names) if has_names else reading.data_set.names if reading.data_set else {}
    missing = [file.name for file, text in zip(files, texts, strict=True) if text is None]
    many = max(_MIN_BACKGROUND_ALLOWED, _MAX_BACKGROUND_SHARE * len(files))
    if reading.options.yolo_missing is None and len(missing) > many:
        raise QuantkitError(
            f"{len(missing)} of {len(files)} photos have no YOLO file in {folder}, such as {missing[0]}. So many may "
            "be photos of nothing, or photos that nobody labelled. Give --yolo-missing empty to score them as having "
            "no objects, or --yolo-missing unlabelled to leave them out of the score."
        )
    return _from_yolo(files, texts, CategoryList(names, reading.classes().names, str(folder)), reading)


def _from_data_set(data_set: DataSet, files: Sequence[File], reading: Reading) -> Annotator:
    """In this format a photo with no file shows nothing, however many there are."""
    texts = label_files(files)
    if not any(texts):
        if reading.split == "val":
            text = f"The val photos of {data_set.path.name} have no YOLO files, so the task was not scored."
            reading.warn(Kind.LABELS, text + concerning([f"files such as {usual_label_file(files[0].path)}"]))
        return _unlabelled
    categories = CategoryList(data_set.names, reading.classes().names, data_set.path.name)
    annotate = _from_yolo(files, texts, categories, reading)

    def checked(row: int, photo: Photo) -> Photo:
        photo = annotate(row, photo)
        classes = set(photo.objects.category_ids.tolist()) if photo.objects and data_set.names else set()
        if unknown := classes - data_set.names.keys():
            raise QuantkitError(f"{texts[row]} has the class {min(unknown)}. Add it to `names` in {data_set.path}.")
        return photo

    return checked


def _from_yolo(
    files: Sequence[File], texts: list[Path | None], categories: CategoryList, reading: Reading
) -> Annotator:
    options = reading.options
    settings = {**(reading.data_set.settings if reading.data_set else {}), **settings_beside(options.class_names)}
    paths = [text for text in texts if text]
    reader = yolo_reader(paths, categories, options.yolo_points, settings, export_of(reading.program))
    if missing := [file.name for file, text in zip(files, texts, strict=True) if text is None]:
        _account_for(missing, len(files), reading)

    def annotate(row: int, photo: Photo) -> Photo:
        if texts[row] is None and options.yolo_missing == "unlabelled":
            return photo
        return replace(photo, objects=reader.objects(texts[row], photo.placement.photo_size, row))

    return annotate


def _account_for(missing: list[str], count: int, reading: Reading) -> None:
    """Say what becomes of the photos that have no YOLO file."""
    meaning = reading.options.yolo_missing
    lack = f"{len(missing)} of {count} photos have no YOLO file"
    outcome = "are left out of the score" if meaning == "unlabelled" else "count as having no objects"
    advice = "" if meaning else " If nobody labelled them, give --yolo-missing unlabelled."
    reading.warn(Kind.LABELS, f"{lack}, and {outcome}.{advice}{concerning(missing)}")


def _from_coco(path: Path, files: Sequence[File], reading: Reading) -> Annotator:
    # Only a model with a stack of maps among its outputs can give masks.
    has_maps = any(len(port.shape) == 4 for entry in reading.program.entries for port in entry.outputs)
    images = read_coco(path, reading.classes().names, with_outlines=has_maps)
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
