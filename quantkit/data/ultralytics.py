"""The settings that Ultralytics appends to a model that it exports, and the preprocessing that they imply."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quantkit.data.structured import read_structured
from quantkit.errors import QuantkitError
from quantkit.runtime.program import Program

LETTERBOX: dict[str, Any] = {"resize": "letterbox", "pad_value": 114, "antialias": False}
"""How YOLO fits a photo to its input, as options of Samples. It resizes with OpenCV, which does not smooth."""
DETECTOR_TASKS = ("detect", "segment", "pose", "obb")
_STRETCH = {"resize": "stretch", "antialias": False}
_RESIZING: dict[str, dict[str, Any]] = {
    **dict.fromkeys((*DETECTOR_TASKS, "semantic"), LETTERBOX),
    "classify": {"resize": "crop"},
    "depth": _STRETCH,
}
# Older releases wrote a Python dict, which is parsed as a literal and never run.
_OLDER_FILES = ("temp_meta.txt", "meta.txt")
_DAMAGE = (QuantkitError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Export:
    """What a model's settings say. Each field is empty where they are silent."""

    task: str = ""
    """In Ultralytics' words, such as detect or pose."""
    names: Any = None
    """As they were written: a list, or a name for each index."""
    keypoint_shape: tuple[int, int] | None = None
    lists_detections: bool = False
    """Whether the model picks its detections itself, with an end-to-end head or with suppression."""
    is_transformer: bool = False
    """RT-DETR is exported as a detector too, but takes its photos stretched."""
    is_yolov5: bool = False
    """Its detectors name no task, but have a stride."""

    @property
    def preprocessing(self) -> dict[str, Any]:
        """As options of Samples. Empty for a task that is not known."""
        resizing = LETTERBOX if self.is_yolov5 else _STRETCH if self.is_transformer else _RESIZING.get(self.task)
        return {"normalize": "0..1", **resizing} if resizing else {}


def export_of(program: Program) -> Export:
    """Empty if the model has no settings, or if they are damaged."""
    settings = _settings(program)
    task = settings.get("task")
    arguments = settings.get("args")
    suppresses = isinstance(arguments, dict) and _is_true(arguments.get("nms"))
    # YOLOv5's classifiers have a stride too, but other preprocessing.
    has_table = any(len(port.shape) == 3 for entry in program.entries for port in entry.outputs)
    return Export(
        task=task if isinstance(task, str) else "",
        names=settings.get("names"),
        keypoint_shape=keypoint_shape(settings.get("kpt_shape")),
        lists_detections=suppresses or _is_true(settings.get("end2end")),
        is_transformer=settings.get("head") == "RTDETRDecoder",
        is_yolov5=task is None and "stride" in settings and has_table,
    )


def keypoint_shape(setting: Any) -> tuple[int, int] | None:
    """From `kpt_shape`: the number of key points, and of numbers for each."""
    is_pair = isinstance(setting, list | tuple) and len(setting) == 2
    if not is_pair or not all(isinstance(item, str | int) for item in setting):
        return None
    count, width = map(str, setting)
    return (int(count), int(width)) if count.isdecimal() and int(count) and width in ("2", "3") else None


def _is_true(setting: Any) -> bool:
    """YAML is read as text."""
    return setting in (True, "true", "True")


def _settings(program: Program) -> dict[str, Any]:
    for name, content in program.attachments:
        settings = None
        with suppress(*_DAMAGE):
            if name == "metadata.json":
                settings = json.loads(content)
            elif name == "metadata.yaml":
                settings = read_structured(content, name)
            elif name in _OLDER_FILES:
                settings = ast.literal_eval(content.decode())
        if isinstance(settings, dict) and "names" in settings:
            return settings
    return {}
