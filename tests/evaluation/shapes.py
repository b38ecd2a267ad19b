"""Photos of turned rectangles with their labels, and models in the form of Ultralytics' exports that find them all."""

import io
import json
import zipfile

import numpy as np
from PIL import Image, ImageDraw

from tests.builder import Net

PHOTO = (256, 128)
INPUT = (128, 96)
"""A letterbox halves a photo and moves it 16 pixels down."""
COUNT = 6
NAMES = ["<b>red", "absent", "green"]
CLASSES = [0, 2]
ROWS = 40

_random = np.random.default_rng(0)
CENTRES = np.array([[70, 64], [190, 64]]) + _random.uniform(-6, 6, (COUNT, 2, 2))
SIZES = np.array([84, 50]) + _random.uniform(-6, 6, (COUNT, 2, 2))
ANGLES = _random.uniform(0.4, 0.7, (COUNT, 2))
_offsets = (SIZES[..., None, :] * [[-1, -1], [1, -1], [1, 1], [-1, 1]] / 2) @ [1, 1j] * np.exp(1j * ANGLES[..., None])
CORNERS = CENTRES[..., None, :] + np.stack([_offsets.real, _offsets.imag], -1)
"""By photo, object and corner. They are the outline, and the key points too."""


def write_data_set(folder, task):
    """Returns its data.yaml. A blue stripe tells a model which photo it sees."""
    for split in ("train", "val"):
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)
        for number, objects in enumerate(CORNERS):
            photo = Image.new("RGB", PHOTO, (0, 0, 20 * (split == "val")))
            draw = ImageDraw.Draw(photo)
            draw.rectangle([2 * number, 0, 2 * number + 1, PHOTO[1]], (0, 0, 255))
            for corners, colour in zip(objects, ((255, 0, 0), (0, 255, 0)), strict=True):
                draw.polygon(corners.ravel().tolist(), colour)
            photo.save(folder / "images" / split / f"{number}.png")
            lines = [[kind, *_label(corners / PHOTO, task)] for kind, corners in zip(CLASSES, objects, strict=True)]
            np.savetxt(folder / "labels" / split / f"{number}.txt", lines, fmt="%g")
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {json.dumps(NAMES)}\n")
    return folder / "data.yaml"


def _label(corners, task):
    box = [*corners.mean(0), *np.ptp(corners, axis=0)]
    if task == "pose":
        return [*box, *np.column_stack([corners, [2] * 4]).ravel()]
    return box if task == "detect" else corners.ravel()


def _columns(task, listed, unit, width):
    """The parts of the output, each by photo, object and column."""
    corners = (CORNERS / 2 + [0, 16]) / unit
    low, high = corners.min(2), corners.max(2)
    boxes = np.dstack([low, high] if listed else [(low + high) / 2, high - low])
    scores = np.tile([[0.9], [0.7]], (COUNT, 1, 1))
    kinds = np.tile(np.array(CLASSES)[:, None], (COUNT, 1, 1))
    parts = [scores, kinds] if listed else [scores * (kinds == np.arange(len(NAMES)))]
    if task == "obb":
        return [np.dstack([(low + high) / 2, SIZES / 2 / unit]), *parts, ANGLES[..., None]]
    if task == "segment":
        parts.append(np.tile(4 * np.eye(3)[:2], (COUNT, 1, 1)))
    if task == "pose":
        parts.append(np.concatenate([corners, np.full((COUNT, 2, 4, 1), 0.9)], -1)[..., :width].reshape(COUNT, 2, -1))
    return [boxes, *parts]


def export(task, *, listed=False, pixels=False, channels_first=False, width=3, spoil=None, described=True):
    """`listed` is an end-to-end head, and `width` the numbers of a key point. `spoil` changes the last columns."""
    parts = _columns(task, listed, np.array([1, 1] if pixels else INPUT), width)
    parts[-1] = spoil(parts[-1]) if spoil else parts[-1]
    net = Net()
    shape = [1, INPUT[1], INPUT[0], 3]
    given = photo = net.input([1, 3, *shape[1:3]] if channels_first else shape)
    if channels_first:
        photo = net("TRANSPOSE", given, [0, 2, 3, 1], shape=shape)
    edge = net("SLICE", photo, [0, 0, 0, 2], [1, INPUT[1], COUNT, 1], shape=[1, INPUT[1], COUNT, 1])
    number = net("ARG_MAX", net("MEAN", edge, [1, 3], shape=[1, COUNT]), 1, shape=[1], dtype="int32", outputType=2)
    tables = [np.pad(part, ((0, 0), (0, ROWS - 2), (0, 0))).astype(np.float32) for part in parts]
    if not listed:  # A raw head has a box in every row.
        tables[0][:, 2:] = tables[0][:, :1]
        tables = [table.transpose(0, 2, 1).copy() for table in tables]
    pieces = [net("GATHER", table, number, shape=[1, *table.shape[1:]]) for table in tables]
    axis = 2 if listed else 1
    outputs = [net("CONCATENATION", *pieces, axis=axis, shape=np.concatenate(tables, axis)[:1].shape, name="head")]
    if task == "segment":
        outputs.append(net("SUB", given, 0.5, name="maps"))
    file = io.BytesIO(net.build(*outputs))
    if described:
        settings = {"task": task, "names": dict(enumerate(NAMES)), "end2end": listed}
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(
                "metadata.json", json.dumps(settings | {"kpt_shape": [4, width]} if task == "pose" else settings)
            )
    return file.getvalue()
