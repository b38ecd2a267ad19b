"""Opens a model in any of the accepted formats."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.formats.source import ModelLike, Source, open_source
from quantkit.graph.codes import IDENTIFIER

_HDF5 = b"\x89HDF\r\n\x1a\n"
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_DESCRIPTIONS = {"saved-model": "a SavedModel", "keras": "a Keras file", "h5": "an HDF5 file"}
# The same bytes each time, so that saved statistics stay valid; and no time spent looking for a GPU.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}


def open_model(model: ModelLike) -> Source:
    if not isinstance(model, str | os.PathLike) or not (kind := _format_of(Path(model))):
        return open_source(model)
    path = Path(model)
    if not importlib.util.find_spec("tensorflow"):
        raise QuantkitError(
            f"{path} is {_DESCRIPTIONS[kind]}, and converting it needs TensorFlow. Give a .tflite file or, "
            'from a clone of quantkit: pip install ".[tensorflow]"'
        )
    return Source(str(path), _convert(path.parent if kind == "saved-model" and path.is_file() else path, kind))


def _format_of(path: Path) -> str | None:
    """By content, since files get renamed."""
    try:
        if path.is_dir():
            return "saved-model" if any((path / name).is_file() for name in _SAVED_MODEL_FILES) else None
        if not path.is_file():  # Reading the start of a pipe would lose it.
            return None
        with path.open("rb") as file:
            head = file.read(len(_HDF5))
        if head[4:] == IDENTIFIER:
            return None
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return "keras" if {"config.json", "metadata.json"} <= set(archive.namelist()) else None
        return "h5" if head == _HDF5 else "saved-model" if path.name in _SAVED_MODEL_FILES else None
    except zipfile.BadZipFile as error:
        raise QuantkitError(f"{path} is a damaged or cut zip archive, not a model. Export or copy it again.") from error
    except OSError:
        return None


def _convert(path: Path, kind: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="quantkit-") as folder:
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("converter_script.py"), kind, path.resolve(), folder],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | _ENVIRONMENT,
        )
        result, refusal = Path(folder, "model.tflite"), Path(folder, "refusal.txt")
        if not done.returncode and result.exists():
            return result.read_bytes()
        if refusal.exists():
            raise QuantkitError(f"Cannot convert {path}: {refusal.read_text('utf-8')}")
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
    raise QuantkitError(
        f"TensorFlow ended with status {done.returncode} while converting {path} ({said}). "
        "Convert it to a float .tflite yourself, and give that."
    )
