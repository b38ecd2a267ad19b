"""Labels from the names of the folders that the sample files are in."""

from collections.abc import Sequence

from quantkit.data.class_lookup import Classes
from quantkit.data.listing import File
from quantkit.data.reading import Reading
from quantkit.errors import Kind, QuantkitError, concerning, near_names


def labels_by_folder(files: Sequence[File], reading: Reading) -> Sequence[int | None]:
    """Each file's class. Unless every folder is a class, no file has one."""
    classes = reading.classes()
    outputs = reading.program.entries[reading.number or 0].outputs
    unlabelled = [None] * len(files)
    # A detector or a segmenter has a label file too, but no one class for each photo.
    if not reading.is_classifier and (reading.data_set or not classes.given):
        return unlabelled
    folder_of_file = [file.name.rpartition("/")[0] for file in files]
    folders = sorted(set(folder_of_file))
    # Files at the top may be of the class that the source folder itself is named after.
    top_name = files[0].root.resolve().name if classes.given else ""
    class_of = {folder: _class_in(folder or top_name, classes) for folder in folders}
    strays = [folder for folder in folders if class_of[folder] is None]
    if not strays:
        return [class_of[folder] for folder in folder_of_file]

    as_many_as_classes = any(port.shape[-1:] == (len(folders),) for port in outputs)
    one_per_class = len(folders) > 1 and "" not in folders and as_many_as_classes
    if one_per_class and all(map(str.isdecimal, folders)) and set(map(int, folders)) == set(range(len(folders))):
        return list(map(int, folder_of_file))
    if classes.given and folders != [""]:
        if not strays[0]:
            raise QuantkitError(f"{files[folder_of_file.index('')].name} is in no class folder. Move it into one.")
        raise QuantkitError(
            f"The folder {strays[0]} is not among the class names; the nearest are "
            f"{near_names(strays[0], classes.names.values())}. Rename it, or give other --class-names."
        )
    if len(strays) < len(folders):
        names = [folder or "." for folder in strays]
        text = f"The model has no class for {len(names)} folder(s), so no labels were used.{concerning(names)}"
        reading.warn(Kind.LABELS, text)
    elif one_per_class:
        text = "The folders look like classes. To measure accuracy, give their order with --class-names."
        reading.warn(Kind.LABELS, text)
    return unlabelled


def _class_in(folder: str, classes: Classes) -> int | None:
    """The class that the innermost possible part of this path is named after."""
    for part in reversed(folder.split("/")):
        if part and (index := classes.find(part)) is not None:
            return index
    return None
