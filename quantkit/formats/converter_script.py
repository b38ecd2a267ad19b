"""Converts a SavedModel or a Keras file to a float .tflite, in a process of its own that alone imports TensorFlow.

Run it as a script with KIND MODEL FOLDER. It leaves model.tflite or refusal.txt in FOLDER.
"""

import importlib
import json
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# These layers hold Python, a pickle, or the path of another program.
_CODE_CARRIERS = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_HARMLESS_FUNCTIONS = re.compile(r"builtins|keras(\.src)?\.(activations|ops)(\.\w+)*")
_DO_IT_YOURSELF = "Convert the model to a float .tflite in your own program, and give that."


class Refusal(Exception):
    """The model is not converted. The message is ready for the user."""


def code_in(config: Any, layer: str = "") -> Iterator[str]:
    """The layers of a Keras configuration that hold code, or refer to code outside Keras."""
    if isinstance(config, list):
        for item in config:
            yield from code_in(item, layer)
    elif isinstance(config, dict):
        kind = config.get("class_name")
        settings = config.get("config")
        if isinstance(settings, dict):
            layer = str(settings.get("name", layer))
        if _is_code(kind, str(config.get("module") or "")):
            yield f"{layer} ({kind})"
            return
        for key, item in config.items():
            if key != "compile_config":  # Losses and optimizers are never loaded.
                yield from code_in(item, layer)


def _is_code(kind: Any, module: str) -> bool:
    """Whether loading an object of this class, from this module, would run something other than Keras."""
    if kind in _CODE_CARRIERS:
        return True
    if kind == "function":
        return not _HARMLESS_FUNCTIONS.fullmatch(module)
    return bool(kind and module and module.partition(".")[0] != "keras")


def _configuration(kind: str, path: Path) -> Any:
    """The description of a Keras file's layers, read without loading the model."""
    if kind == "keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    with importlib.import_module("h5py").File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise Refusal("it holds no model, perhaps only weights. Save the whole model with model.save().")
        return json.loads(file.attrs["model_config"])


def _from_keras(kind: str, path: Path, folder: Path) -> bytes:
    """Convert a .keras or .h5 file that holds no code. Its batch size stays free if the converter can manage that."""
    if layers := list(dict.fromkeys(code_in(_configuration(kind, path)))):
        raise Refusal(
            f"these layers carry code, which quantkit will not run: {', '.join(layers[:8])}. {_DO_IT_YOURSELF}"
        )
    if path.suffix != f".{kind}":  # Keras goes by the name.
        path = Path(shutil.copyfile(path, folder / f"model.{kind}"))
    keras = importlib.import_module("keras")
    tf = importlib.import_module("tensorflow")
    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    if not getattr(model, "inputs", None):
        raise Refusal("the model does not say what its inputs are. Start it with keras.Input, and save it again.")

    def convert(batch: int | None) -> bytes:
        specs = [tf.TensorSpec((x.shape[0] or batch, *x.shape[1:]), x.dtype, x.name) for x in model.inputs]
        # Several inputs must be given in the model's own structure, which may be a list or a dict.
        structure = getattr(model, "input", specs[0]) if len(specs) > 1 else specs[0]
        nested = keras.tree.pack_sequence_as(structure, specs)
        exported = str(folder / f"batch-{batch}")
        model.export(exported, format="tf_saved_model", input_signature=[nested], verbose=False)
        return tf.lite.TFLiteConverter.from_saved_model(exported, signature_keys=["serving_default"]).convert()

    try:
        return convert(None)
    except Exception:  # Recurrent layers become builtin ops only at a fixed batch size.
        return convert(1)


def _cause(error: Exception) -> str:
    """The useful part of a converter's error, which can run to pages."""
    text = str(error)
    if unsupported := re.search(r"TF Select ops: (.*)|Custom ops: (.*)", text):
        return f"TFLite has no builtin op for {unsupported[1] or unsupported[2]}"
    first = next((line.strip() for line in text.splitlines() if line.strip()), type(error).__name__)
    return first[:300].rstrip(".")


def main(kind: str, path: Path, folder: Path) -> None:
    try:
        if kind == "saved-model":
            tf = importlib.import_module("tensorflow")
            content = tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()
        else:
            content = _from_keras(kind, path, folder)
    except Exception as error:
        message = str(error) if isinstance(error, Refusal) else f"{_cause(error)}. {_DO_IT_YOURSELF}"
        (folder / "refusal.txt").write_text(message, "utf-8", "replace")
    else:
        (folder / "model.tflite").write_bytes(content)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
