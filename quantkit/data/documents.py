"""Reads text, or token ids, from what was given as data."""

import itertools
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.options import Arguments, Samples
from quantkit.errors import QuantkitError, listed
from quantkit.files import lines_of
from quantkit.kernels import Array

_PLAIN = (".txt", ".text", ".md", ".raw")
_JSON_LINES = (".jsonl", ".ndjson")
# A stream of texts may never end. This is far more than any fit takes.
_MAX_RECORDS = 100_000
_ARRAYS = (".npy", ".npz")
# What data sets call their text or their token ids, and the parts of an exchange in the order that they are read.
_ID_FIELDS = ("input_ids", "tokens", "ids")
_TEXT_FIELDS = ("text", "content", "sentence", "value", "messages", "conversations")
_EXCHANGE_FIELDS = {
    "system": "system",
    **dict.fromkeys(("instruction", "prompt", "question", "input"), "user"),
    **dict.fromkeys(("output", "completion", "response", "answer"), "assistant"),
}
# Other names of the roles, such as ShareGPT's.
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Document:
    content: str | Array
    """Text, or token ids."""
    label: Any = None
    is_file: bool = False
    """Whether it is a whole text file, whose lines are an encoder's samples."""
    turns: tuple[tuple[str, str], ...] = ()
    """If it is a conversation: each turn's role, such as user or assistant, and its text."""


def read_documents(data: Any) -> list[Document] | None:
    """None if the data is something other than text and token ids."""
    source = Samples(None).around(data).source
    if isinstance(source, Arguments):
        return _from_paths([Path(text).expanduser() for text in source.texts])
    if isinstance(source, str | os.PathLike):
        return _from_paths([Path(source).expanduser()])
    if isinstance(source, np.ndarray):
        return _from_ids(source)
    if callable(source) and not isinstance(source, Iterable):
        return read_documents(listed_text(source()))
    if (
        isinstance(source, Sized)
        and isinstance(source, Iterable)
        and not isinstance(source, Sequence | Mapping | Iterator)
    ):
        source = listed_text(iter(source))  # Such as a Hugging Face data set.
    if not isinstance(source, Sequence) or not source:
        return None
    if all(isinstance(item, os.PathLike) for item in source):
        return _from_paths([Path(item) for item in source])
    if isinstance(source[0], int | np.integer):
        return _from_ids(np.asarray(source))
    documents = [_from_record(item) for item in source]
    return None if None in documents else [document for document in documents if document]


def listed_text(data: Any) -> Any:
    """An iterator of texts as a list, which can be read again. Other data keeps all its items."""
    if isinstance(data, Samples):
        return replace(data, source=listed_text(data.source))
    if not isinstance(data, Iterator):
        return data
    first = list(itertools.islice(data, 1))
    items = itertools.chain(first, data)
    return list(itertools.islice(items, _MAX_RECORDS)) if first and _from_record(first[0]) else items


def _from_paths(paths: Sequence[Path]) -> list[Document] | None:
    documents: list[Document] = []
    for path in paths:
        found = _from_folder(path) if os.path.isdir(path) else _from_file(path)
        if found is None:
            return None
        documents += found
    return documents


def _from_folder(folder: Path) -> list[Document] | None:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (*_PLAIN, *_JSON_LINES))
    visible = [path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    return _from_paths([path for path in visible if path.is_file()]) if visible else None


def _from_file(path: Path) -> list[Document] | None:
    suffix = path.suffix.lower()
    if suffix in _PLAIN and "=" in str(path) and not os.path.exists(path):
        return None  # It may be INPUT=PATH.
    if suffix in _PLAIN:
        return [Document("".join(lines_of(path)), is_file=True)]
    if suffix in _JSON_LINES:
        return list(_json_lines(path))
    return _from_array_file(path) if suffix in _ARRAYS else None


def _json_lines(path: Path) -> Iterator[Document]:
    for number, line in enumerate(lines_of(path), start=1):
        if not line.strip():
            continue
        try:
            document = _from_record(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise QuantkitError(
                f"Line {number} of {path} is not JSON ({error}). Put one value on each line."
            ) from error
        if document is None:
            raise QuantkitError(
                f"Line {number} of {path} holds neither text nor token ids. Give a string, a list of ids, or an "
                f"object with one of the fields {listed(('text', 'messages', 'prompt', 'input_ids'))}."
            )
        yield document


def _from_record(record: Any) -> Document | None:
    content = _ids_in(record)
    if content is None:
        content = _text_in(record)
    label = record.get("label") if isinstance(record, Mapping) else None
    turns = _turns_in(record) if isinstance(content, str) else ()
    return None if content is None else Document(content, label, turns=turns)


def _turns_in(record: Any) -> tuple[tuple[str, str], ...]:
    """Those of a list of messages, or of an exchange such as a prompt with its completion."""
    if isinstance(record, list):
        roles = [isinstance(item, Mapping) and (item.get("role") or item.get("from")) for item in record]
        if not all(isinstance(role, str) for role in roles):
            return ()
        pairs = zip((str(role).strip().lower() for role in roles), record, strict=True)
        return tuple((_ROLES.get(role, role), _text_in(item) or "") for role, item in pairs)
    if not isinstance(record, Mapping):
        return ()
    if whole := [name for name in _TEXT_FIELDS if name in record]:
        return _turns_in(record[whole[0]])
    turns: list[tuple[str, str]] = []
    for role, names in itertools.groupby(_EXCHANGE_FIELDS, _EXCHANGE_FIELDS.__getitem__):
        values = [record[name] for name in names if record.get(name)]
        if messages := [turn for value in values for turn in _turns_in(value)]:
            turns += messages
        elif text := _text_in(values):
            turns.append((role, text))
    return tuple(turns)


def _ids_in(record: Any) -> Any:
    if isinstance(record, Mapping):
        # Samples that name each of a signature's inputs have `tokens` too, as arrays beside the positions.
        return next((_ids_in(record[name]) for name in _ID_FIELDS if isinstance(record.get(name), list)), None)
    if isinstance(record, np.ndarray):
        return record if record.dtype.kind in "iu" and record.ndim == 1 else None
    is_ids = isinstance(record, list) and record and all(type(item) is int and abs(item) < 2**63 for item in record)
    return np.array(record, np.int64) if is_ids else None


def _text_in(record: Any) -> str | None:
    """The turns of a conversation, and the parts of an exchange, each get a line."""
    if isinstance(record, Mapping):
        whole = [name for name in _TEXT_FIELDS if name in record]
        record = [record[name] for name in whole[:1] or _EXCHANGE_FIELDS if name in record]
    if isinstance(record, list):
        parts = [text for text in map(_text_in, record) if text is not None]
        return "\n".join(parts) if parts else None
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return record.encode(errors="replace").decode() if isinstance(record, str) else None


def _from_array_file(path: Path) -> list[Document] | None:
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return _from_ids(loaded)
        with loaded:
            return _from_ids(loaded[loaded.files[0]]) if len(loaded.files) == 1 else None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None  # The reader of arrays says what is wrong with it.


def _from_ids(ids: Array) -> list[Document] | None:
    if ids.dtype.kind == "U":
        return [Document(str(text)) for text in ids.reshape(-1)]
    if ids.dtype.kind not in "iu" or not ids.ndim or not ids.size:
        return None
    return [Document(row) for row in ids.reshape(-1, ids.shape[-1])]
