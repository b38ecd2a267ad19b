"""Fills in the options that the user left open from the model's metadata, and says what was taken."""

from dataclasses import replace
from typing import Any

from quantkit.data.class_lists import names_by_index
from quantkit.data.normalization import takes_reals
from quantkit.data.reading import Reading
from quantkit.data.ultralytics import LETTERBOX, export_of

_WORDS = {
    "normalize": "pixels from 0 to 1",
    "resize": "resizing by {}",
    "pad_value": "padding with grey {}",
    "antialias": "no antialiasing",
}


def with_defaults(reading: Reading, are_photos: bool) -> Reading:
    export = export_of(reading.program)
    taken = [f"the task {export.task}"] if export.task else []
    if (names := names_by_index(export.names)) and reading.options.class_names is None:
        taken.append(f"{len(names)} class name(s)")
    if export.keypoint_shape:
        taken.append(f"{export.keypoint_shape[0]} key point(s)")
    filled = _left_open(export.preprocessing, reading) if are_photos else {}
    if taken or filled:
        reading.note(f"From the model's metadata: {', '.join([*taken, *_in_words(filled)])}.")
    if reading.data_set and not export.preprocessing and reading.options.resize is None and _is_like_yolo(reading):
        filled = _left_open(LETTERBOX, reading)
        reading.note(f"As is usual for YOLO, since the model does not say: {', '.join(_in_words(filled))}.")
    return replace(reading, options=replace(reading.options, **filled))


def _is_like_yolo(reading: Reading) -> bool:
    """Whether it gives a table of detections, perhaps with maps. An SSD has flat lists of scores and classes."""
    return min((len(port.shape) for port in reading.entry.outputs), default=0) == 3


def _left_open(defaults: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Those that neither a flag nor the input itself settles."""
    if not defaults:
        return {}
    options = reading.options
    port = reading.port
    settled = {name for name in defaults if getattr(options, name) is not None}
    if options.normalizes or reading.hints.std or port.dtype == "uint8" or not takes_reals(port):
        settled.add("normalize")
    if options.resize not in (None, "letterbox"):
        settled.add("pad_value")
    return {name: value for name, value in defaults.items() if name not in settled}


def _in_words(options: dict[str, Any]) -> list[str]:
    return [_WORDS[name].format(value) for name, value in options.items()]
