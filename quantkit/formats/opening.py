"""Opens a model in any of the accepted formats."""

import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.formats.source import ModelLike, Source, is_tflite, open_source

_log = logging.getLogger(__name__)

_HDF5 = b"\x89HDF\r\n\x1a\n"
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_MEMBERS = {"config.json", "metadata.json"}
_DESCRIPTIONS = {"saved-model": "a SavedModel", "keras": "a Keras file", "h5": "an HDF5 file"}
# A fixed hash seed gives the same bytes each time, so saved statistics stay valid. Looking for a GPU only takes time.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}


def open_model(model: ModelLike) -> Source:
    """A .tflite model as it is, or a SavedModel or Keras file converted to one."""
    if not isinstance(model, str | os.PathLike):
        return open_source(model)
    path = Path(model)
    kind = _format_of(path)
    if kind is None:
        return open_source(model)
    if not importlib.util.find_spec("tensorflow"):
        raise QuantkitError(
            f"{path} is {_DESCRIPTIONS[kind]}, and converting it needs TensorFlow. Give a .tflite file or, "
            'from a clone of quantkit: pip install ".[tensorflow]"'
        )
    _log.info("%s is %s; converting it with TensorFlow.", path, _DESCRIPTIONS[kind])
    # A SavedModel is its folder, but people also name the .pb file in it.
    root = path.parent if kind == "saved-model" and path.is_file() else path
    return Source(str(path), _convert(root, kind))


def _format_of(path: Path) -> str | None:
    """The format to convert from, if any. It goes by content, since files get renamed."""
    try:
        if path.is_dir():
            return "saved-model" if any((path / name).is_file() for name in _SAVED_MODEL_FILES) else None
        if not path.is_file():  # Reading the start of a pipe would lose it.
            return None
        with path.open("rb") as file:
            head = file.read(len(_HDF5))
        if is_tflite(head):
            return None
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return "keras" if _KERAS_MEMBERS.issubset(archive.namelist()) else None
        if head == _HDF5:
            return "h5"
        return "saved-model" if path.name in _SAVED_MODEL_FILES else None
    except zipfile.BadZipFile as error:
        raise QuantkitError(f"{path} is a damaged or cut zip archive, not a model. Export or copy it again.") from error
    except OSError:
        return None


def _convert(path: Path, kind: str) -> bytes:
    """TensorFlow runs in a process of its own, which keeps its crashes and its memory away from ours."""
    script = Path(__file__).with_name("converter_script.py")
    with tempfile.TemporaryDirectory(prefix="quantkit-") as folder:
        done = subprocess.run(
            [sys.executable, "-P", script, kind, path.resolve(), folder],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | _ENVIRONMENT,
        )
        result = Path(folder, "model.tflite")
        if not done.returncode and result.exists():
            return result.read_bytes()
        refusal = Path(folder, "refusal.txt")
        if refusal.exists():
            raise QuantkitError(f"Cannot convert {path}: {refusal.read_text('utf-8')}")
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise QuantkitError(
        f"TensorFlow ended with status {done.returncode} while converting {path} ({last_line[:300]}). "
        "Convert it to a float .tflite yourself, and give that."
    )
