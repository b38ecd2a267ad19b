"""Turns whatever was given as data into records, for each entry point that it names."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantkit.data import arrays, listing
from quantkit.data.arguments import by_entry
from quantkit.data.class_lookup import Classes
from quantkit.data.data_yaml import describe, open_data_set
from quantkit.data.defaults import with_defaults
from quantkit.data.folders import read_files
from quantkit.data.joining import filled, is_constant, side_by_side, with_constants
from quantkit.data.labels import label_path, with_labels
from quantkit.data.normalization import Normalization, chosen_normalization, takes_reals
from quantkit.data.objects import is_array, read_object
from quantkit.data.options import Arguments, Samples
from quantkit.data.raw import open_raw
from quantkit.data.reading import Reading
from quantkit.data.records import LABEL_KEYS, Records, RecordStream
from quantkit.data.scripts import SCRIPT, call_function
from quantkit.data.signatures import entry_for
from quantkit.data.table_samples import read_rows
from quantkit.errors import Kind, QuantkitError, listed
from quantkit.runtime.program import Entry, Port

_TABLES = (".csv", ".tsv", ".tab")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleSource:
    """Opened records, with what binding them will need."""

    number: int | None
    """The entry point, or None if each record says so itself."""
    records: Records | RecordStream
    classes: Classes
    normalizations: Mapping[str | None, Normalization] = field(default_factory=dict)
    """Those that are still to be applied, by input."""
    photos: bool = False


def open_sources(reading: Reading) -> list[SampleSource]:
    """A source for each entry point that the data names, or a single one."""
    reading = _called(reading)
    data = reading.options.source
    entries = reading.program.entries
    signatures = [entry.signature for entry in entries]
    if isinstance(data, Arguments):
        parts = by_entry(data.texts, entries)
        if list(parts) in ([None], [reading.number]):
            return open_sources(reading.of(*parts.values()))
        return [_open(reading.of(part, number=number)) for number, part in parts.items()]
    if _is_by_signature(data, entries):
        return [_open(reading.of(part, number=signatures.index(name))) for name, part in data.items()]
    return [_open(reading)]


def _is_by_signature(data: Any, entries: Sequence[Entry]) -> bool:
    """Whether it is a dict whose keys are signatures."""
    if not isinstance(data, Mapping) or not data or not set(data) <= {entry.signature for entry in entries}:
        return False
    # A signature may be named like an input.
    inputs = {port.name for entry in entries for port in entry.inputs}
    return not set(data) <= inputs or all(isinstance(part, Mapping) for part in data.values())


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _called(reading: Reading) -> Reading:
    """With a function replaced by what it returns."""
    data = reading.options.source
    if _is_path(data) and (script := SCRIPT.fullmatch(os.path.expanduser(data))) and not os.path.isdir(data):
        return reading.of(call_function(Path(script[1]), script[2], reading.files))
    if callable(data) and not isinstance(data, Iterable):
        return reading.of(data())
    return reading


def _open(reading: Reading) -> SampleSource:
    """The source of one entry point, or of one of its inputs."""
    reading = _called(reading)
    options = reading.options
    data = options.source
    if isinstance(data, Mapping) and not all(is_array(part) or _is_values(part) for part in data.values()):
        return _by_input(data, reading)
    records: Records | RecordStream
    reading = replace(reading, data_set=open_data_set(data))
    files = _files(data, reading)
    are_photos = bool(files) and listing.kind_of(files[0].name) == "photos"
    reading = with_defaults(reading, are_photos)
    is_table = not files and _is_path(data) and Path(data).suffix.lower() in _TABLES + listing.LIST_SUFFIXES
    if (options.columns or options.drop_columns) and not is_table and reading.input is None:
        reading.warn(Kind.SETTINGS, "Only a table has columns to choose or drop; these samples were used whole.")
    if options.features and reading.input is None and not (files and listing.kind_of(files[0].name) == "audio"):
        reading.warn(Kind.SETTINGS, "Only audio files are turned into features; these samples were used as they are.")
    if files:
        _log.info("Found %d file(s) of %s.", len(files), listing.kind_of(files[0].name))
        records = read_files(files, reading)
        if are_photos:  # These are normalized as they are decoded.
            return SampleSource(reading.number, records, reading.classes(), photos=True)
    elif _is_path(data):
        records = with_labels(_read_file(Path(os.path.expanduser(data)), reading), reading)
    else:
        records = with_labels(read_object(data), reading)
    if reading.input is None and (options.resize or options.bgr or options.antialias is False):
        text = "Only photo files are resized or turned to BGR; these samples were used as they are."
        reading.warn(Kind.SETTINGS, text)
    normalizations = {}
    if normalization := chosen_normalization(options):
        normalizations[None if reading.input is None else reading.port.name] = normalization
    return SampleSource(reading.number, records, reading.classes(), normalizations)


def _is_values(data: Any) -> bool:
    """Whether it is a list of samples, rather than of the paths of sample files."""
    if not isinstance(data, list | tuple):
        return False
    return not (data and _is_path(data[0]) and listing.kind_of(str(data[0])))


def _files(data: Any, reading: Reading) -> list[listing.File]:
    """The files of a source that has one for each sample; else none."""
    if reading.data_set:
        files = reading.data_set.photos(reading.split, reading.warn)
        reading.note(describe(reading.data_set, reading.split, len(files)))
        return files
    if isinstance(data, list | tuple) and not _is_values(data):
        files = [listing.File(Path(), Path(item).as_posix()) for item in data if listing.kind_of(str(item))]
        return listing.of_one_kind(files, "the list", reading.warn)
    if not _is_path(data):
        return []
    path = Path(os.path.expanduser(data))
    if not os.fspath(data) or not os.path.exists(path):
        raise QuantkitError(f"The samples {os.fspath(data) or repr('')} do not exist. Check the path.")
    if path.is_dir():
        return listing.in_folder(path, label_path(reading), reading.warn)
    if not path.is_file():
        raise QuantkitError(f"{path} is not an ordinary file or a folder. Save the samples to a file first.")
    if listing.kind_of(path.name) in ("photos", "audio"):
        return [listing.File(path.parent, path.name)]
    return listing.in_list(path, reading.warn) if path.suffix.lower() in listing.LIST_SUFFIXES else []


def _read_file(path: Path, reading: Reading) -> Records:
    """The records of a file that holds many samples."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return arrays.rows_of(arrays.open_npy(path, reading.files), path.name)
    if suffix == ".npz":
        return arrays.named_rows_of(arrays.open_npz(path, reading.files), path.name)
    if listing.kind_of(path.name) == "arrays":
        return arrays.rows_of(open_raw(path, reading.port, reading.files, reading.warn), path.name)
    if suffix in _TABLES + listing.LIST_SUFFIXES:
        return read_rows(path, reading)
    raise QuantkitError(
        f"Cannot read samples from {path}. Give a folder, a .txt list of paths, a data.yaml, a .csv, .tsv, .npy, "
        ".npz or .bin file, or file.py:function."
    )


def _by_input(given: Mapping[str, Any], reading: Reading) -> SampleSource:
    """One source or constant for each input, joined row by row."""
    reading = replace(reading, number=entry_for(given, reading.number, reading.program))
    ports = {name: port for port in reading.entry.inputs for name in (port.tensor_name, port.name)}
    data = dict(given)
    for key in LABEL_KEYS:
        if key in data and key not in ports:
            reading = reading.of(Samples(data, labels=data.pop(key)))
    if len(reading.entry.inputs) > 1 and (unknown := [name for name in data if name not in ports]):
        names = listed(port.name for port in reading.entry.inputs)
        raise QuantkitError(f"The model has no input {unknown[0]}. Its inputs are {names}.")
    constants = {name: value for name, value in data.items() if name in ports and is_constant(value)}
    data = {name: part for name, part in data.items() if name not in constants}
    if not data:
        raise QuantkitError("Every input was given a single number. Give samples for at least one, as INPUT=PATH.")
    reading = replace(reading, constants=tuple(map(float, constants.values())))

    labelled = _labelled_input(data, reading)
    without_labels = replace(reading, options=replace(reading.options, labels=None, label_column=None))
    parts: dict[str, SampleSource] = {}
    for name, part in data.items():
        context = reading if name == labelled else without_labels
        parts[name] = _open(context.of(part, input=name))
    records = side_by_side({name: parts[name].records for name in (labelled, *parts)})
    if constants:
        arrays_by_input = {name: filled(value, ports[name]) for name, value in constants.items()}
        records = with_constants(records, labelled, arrays_by_input)
    classes = next((part.classes for part in parts.values() if part.classes.given), parts[labelled].classes)
    return SampleSource(reading.number, records, classes, _normalizations(data, parts, ports))


def _labelled_input(data: Mapping[str, Any], reading: Reading) -> str:
    """The input whose source is read with the labels that were given for the whole.

    A table may hold them in a column, and a folder lets them go by file name. Any other source takes them in order.
    """
    paths = {name: part for name, part in data.items() if _is_path(part)}
    tables = [name for name, path in paths.items() if Path(path).suffix.lower() in _TABLES]
    if tables and reading.options.labels is None:
        return tables[0]
    folders = [name for name, path in paths.items() if os.path.isdir(path)]
    return folders[0] if folders else next(iter(data))


def _normalizations(
    data: Mapping[str, Any], parts: Mapping[str, SampleSource], ports: Mapping[str, Port]
) -> dict[str | None, Normalization]:
    """Each part's own. One for the whole is for its photos if it has any, and otherwise for its one input of reals."""
    normalizations: dict[str | None, Normalization] = {}
    inheriting = []
    for name, part in parts.items():
        if isinstance(data[name], Samples) and data[name].normalizes:
            normalizations.update(part.normalizations)
        elif name not in ports or takes_reals(ports[name]):
            inheriting.append(part)
    if any(part.photos for part in inheriting):
        return normalizations
    for part in inheriting:
        for key, normalization in part.normalizations.items():
            # If several could take it, it goes under None, which binding refuses with the remedy.
            normalizations[None if len(inheriting) > 1 else key] = normalization
    return normalizations
