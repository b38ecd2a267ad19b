"""A small digit classifier and its samples, made by scripts/train_demo.py.

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, CC BY 4.0), as shipped with scikit-learn.
"""

from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.files import replacing

_FILES = ("digits.tflite", "calibration.npz", "test.npz")


def unpack(folder: Path) -> list[Path]:
    """Copy the model, the calibration samples and the labelled test samples into the folder. Returns their paths."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise QuantkitError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from error
    contents = {folder / name: Path(__file__).with_name(name).read_bytes() for name in _FILES}
    for path, content in contents.items():
        if path.is_file() and path.read_bytes() != content:
            raise QuantkitError(f"{path} exists and is not the demo's. Choose another folder.")
    for path, content in contents.items():
        with replacing(path) as file:
            file.write(content)
    return list(contents)
