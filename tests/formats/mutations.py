"""Seeded damage to models, statistics files and recipes."""

import copy
import io
import json
import math
import struct
import tomllib
import zipfile

import numpy as np
import tomli_w
from ai_edge_litert import schema_py_generated as schema

from tests.formats.flat import flat, repacked

_INTEGERS = (-1, 0, 1, 2, 3, 4, 5, 9, 17, 127, 255, 70_000, 2**31 - 1, -(2**31))
_FLOATS = (0.0, -1.0, 1e-42, 1e-20, 1e20, 3e38, math.inf, -math.inf, math.nan)
_VALUES = (
    *_INTEGERS,
    *_FLOATS,
    2**70,
    True,
    "",
    "*",
    "[",
    "int16",
    "float",
    "1e39",
    "-inf",
    "0",
    [],
    [[1]],
    {},
    {"": 1},
)


def damaged_bytes(content, random):
    """Most of a model's tables lie near its start."""
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 8])):
        at = int(len(content) * random.random() ** 2)
        kind = random.random()
        if kind < 0.05:
            return bytes(content[:at])
        if kind < 0.1:
            del content[at : at + random.randint(1, 8)]
        elif kind < 0.5:
            content[at] ^= 1 << random.randrange(8)
        else:
            word = (
                struct.pack("<i", random.choice(_INTEGERS))
                if kind < 0.85
                else struct.pack("<f", random.choice(_FLOATS))
            )
            content[at - at % 4 : at - at % 4 + 4] = word
    return bytes(content)


def _fields(table):
    """Every field that is set, as (table, name), at any depth."""
    for name, value in vars(table).items():
        if value is not None and name not in ("version", "debugMetadataIndex", "hasRank"):
            yield table, name
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _fields(inner)


def _other(value, random):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | np.integer):
        return random.choice([int(value) + 1, int(value) - 1, random.randrange(130), random.choice(_INTEGERS)])
    if isinstance(value, float | np.floating):
        return random.choice(_FLOATS)
    if isinstance(value, bytes):
        return random.choice([None, b"", b"\xff\x1b[2J", b"x0"])
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.size % 4 == 0 < value.size:
        words = value.view(random.choice([np.float32, np.int32])).copy()
        words[random.choice([slice(None), 0])] = _other(words[0], random)
        return words.view(np.uint8)
    if not isinstance(value, list | np.ndarray) or not len(value):
        return None
    items, at = list(value), random.randrange(len(value))
    changed = [] if hasattr(items[at], "Pack") else [[_other(items[at], random)]] * 3
    items[at : at + 1] = random.choice([[], [items[at]] * 2, [random.choice(items)], *changed])
    return items


def damaged_fields(content, random):
    """A well-formed flatbuffer that says something wrong."""
    while True:
        model = flat(content)
        fields = list(_fields(model))
        try:
            for table, name in random.sample(fields, random.choice([1, 1, 2, 3])):
                setattr(table, name, _other(getattr(table, name), random))
                if isinstance(table, schema.OperatorCodeT):
                    table.deprecatedBuiltinCode = 0
            return repacked(model)
        except (TypeError, ValueError, OverflowError, struct.error):  # The value does not fit the field.
            continue


def _damage_document(document, random):
    for _ in range(random.choice([1, 1, 3])):
        holder = document
        while holder:
            key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.85:
                holder = holder[key]
                continue
            if random.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(random.choice(_VALUES))
            break
    return document


def damaged_statistics(content, random):
    if random.random() < 0.3:
        return damaged_bytes(content[::-1], random)[::-1] if random.random() < 0.5 else damaged_bytes(content, random)
    document = json.loads(zipfile.ZipFile(io.BytesIO(content)).read("statistics.json"))
    _damage_document(document["tensors"] if random.random() < 0.8 else document, random)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("statistics.json", json.dumps(document))
    return file.getvalue()


def damaged_recipe(content, random):
    if random.random() < 0.3:
        return damaged_bytes(content, random)
    return tomli_w.dumps(_damage_document(tomllib.loads(content.decode()), random)).encode()
