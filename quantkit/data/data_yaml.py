"""A data set as Ultralytics describes it in a data.yaml: where its photos are, and what its labels mean.

Only the entries that are named here are read. `download` holds a script or an address, and is never used.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from quantkit.data import listing
from quantkit.data.class_lists import names_by_index
from quantkit.data.listing import File
from quantkit.data.options import Arguments, Samples
from quantkit.data.structured import YAML_SUFFIXES, read_structured
from quantkit.errors import Kind, QuantkitError, Warn, indented

Split = Literal["train", "val"]

_KEYS: dict[Split, tuple[str, ...]] = {"train": ("train",), "val": ("val", "validation", "valid")}
_PURPOSES = {"train": "calibrate on", "val": "compare on"}
_NOTHING = (None, "", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class DataSet:
    path: Path
    """Of the YAML file."""
    settings: Mapping[str, Any]
    names: dict[int, str]
    """Of the classes that the labels number. Empty if it gives only their count."""

    def places(self, split: Split) -> list[str]:
        """The split's folders, lists and photos, as they are written. Empty if it has no such split."""
        given: Any = next((self.settings[key] for key in _KEYS[split] if self.settings.get(key) not in _NOTHING), [])
        places = given if isinstance(given, list) else [given]
        if not all(isinstance(place, str) and place for place in places):
            raise QuantkitError(f"`{split}` in {self.path} is not a path or a list of paths. Write it as one.")
        return [_as_path(place) for place in places]

    @property
    def has_validation(self) -> bool:
        """Small sets give the same photos for both splits, and those then check nothing."""
        return self.places("val") not in ([], self.places("train"))

    def located(self, split: Split, warn: Warn) -> list[Path]:
        """The split's places, under the first root that has them all."""
        places = self.places(split)
        if not places:
            raise QuantkitError(
                f"{self.path} has no entry `{split}`, which names the photos to {_PURPOSES[split]}. Add it, as in "
                f"`{split}: images/{split}`, or give a folder of photos as --data."
            )
        # The file's own folder comes last, for a set that was moved since `path` was written.
        beside = Path(os.path.abspath(self.path.parent))
        tried = {root: [_under(root, place) for place in places] for root in (*self._roots(), beside)}
        for root, paths in tried.items():
            if all(map(os.path.exists, paths)):
                if self._root and root not in self._roots() and root.name != Path(self._root).name:
                    text = f"The `path` in {self.path.name} lacks the {split} photos, so those beside it were used."
                    warn(Kind.SAMPLES, text)
                return paths
        missing = (next(path for path in paths if not os.path.exists(path)) for paths in tried.values())
        never = " Its `download` entry is never run, so fetch them first." if "download" in self.settings else ""
        raise QuantkitError(
            f"The {split} photos of {self.path} were not found.{never} Set `path` in it to the data set's folder. "
            "These do not exist:",
            *indented(list(dict.fromkeys(map(str, missing)))),
        )

    def photos(self, split: Split, warn: Warn) -> list[File]:
        files = (file for path in self.located(split, warn) for file in self._photos_at(path, warn))
        return list({file.path: file for file in files}.values())

    def _photos_at(self, path: Path, warn: Warn) -> list[File]:
        if path.is_dir():
            return listing.in_folder(path, None, warn, only="photos")
        if not path.is_file():  # Opening a pipe would hang.
            files = []
        elif listing.kind_of(path.name):
            files = [File(path.parent, path.name)]
        else:
            files = listing.in_list(path, warn)
        if not files or listing.kind_of(files[0].name) != "photos":
            raise QuantkitError(f"{self.path} names {path}, which is not a folder of photos or a list of their paths.")
        return files

    @property
    def _root(self) -> str:
        root = self.settings.get("path")
        if root not in _NOTHING and not isinstance(root, str):
            raise QuantkitError(f"`path` in {self.path} is not a path. Write the data set's folder there.")
        return "" if root in _NOTHING else _as_path(str(root))

    def _roots(self) -> list[Path]:
        """Ultralytics starts a relative `path` from the current folder, or from one named datasets."""
        folder = self.path.parent
        starts = [folder, Path(), Path("datasets"), Path("../datasets"), folder / "datasets", folder / ".."]
        return [Path(os.path.abspath(start / self._root)) for start in starts] if self._root else []


def _as_path(text: str) -> str:
    """It may have been written on Windows."""
    return os.path.expanduser(text.strip().replace("\\", "/"))


def _under(root: Path, place: str) -> Path:
    """Roboflow writes ../train/images for a folder that lies beside the file."""
    path = Path(os.path.normpath(root / place))
    return root / place.removeprefix("../") if not os.path.exists(path) else path


def open_data_set(source: Any) -> DataSet | None:
    """None if the source is not the path of a YAML file."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() not in YAML_SUFFIXES or not os.path.isfile(path):
        return None
    settings = read_structured(path, str(path))
    if not isinstance(settings, dict):
        raise QuantkitError(f"{path} describes no data set. Give it the entries `train`, `val` and `names`.")
    names = names_by_index(settings.get("names"))
    if not names and settings.get("names") not in _NOTHING:
        raise QuantkitError(f"`names` in {path} is not a list of class names, or a name for each index.")
    return DataSet(path, settings, names)


def data_set_in(data: Any) -> DataSet | None:
    """None unless the samples are one data set."""
    source = Samples(None).around(data).source
    sources = source.texts if isinstance(source, Arguments) else [source]
    return open_data_set(sources[0]) if len(sources) == 1 else None


def validation_in(data: Any) -> Samples | None:
    """The same samples for a final check, if they are a data set with photos for that. It has its own labels."""
    data_set = data_set_in(data)
    return replace(Samples(None).around(data), labels=None) if data_set and data_set.has_validation else None


def label_files(files: Sequence[File]) -> list[Path | None]:
    """Each photo's YOLO file, or None if it has none."""
    return [next(filter(os.path.isfile, _label_places(file.path)), None) for file in files]


def usual_label_file(photo: Path) -> Path:
    """Under `labels` in place of the last folder named `images`, or beside the photo if there is no such folder."""
    folders = list(photo.parent.parts)
    if "images" in folders:
        folders[len(folders) - 1 - folders[::-1].index("images")] = "labels"
    return Path(*folders, f"{photo.stem}.txt")


def _label_places(photo: Path) -> list[Path]:
    """A folder of photos may be a link into the place where the labels are."""
    photo = Path(os.path.abspath(photo))
    linked = photo.parent.resolve() / photo.name
    return [usual_label_file(photo), usual_label_file(linked), photo.with_suffix(".txt")]


def describe(data_set: DataSet, split: Split, count: int) -> str:
    """What was taken from it, as a sentence."""
    is_shared = split == "val" and not data_set.has_validation
    shared = " They are its train photos too, so the figures may flatter the model." if is_shared else ""
    return f"From {data_set.path.name}: {count} {split} photo(s).{shared}"
