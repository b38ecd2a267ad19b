"""C for a device that has no file system: a source that holds the model as an array, and its header."""

import os
import re
from mmap import mmap
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.files import PathLike, check_writable, open_text, replacing, together
from quantkit.formats.c_header import Findings, array_declarations, header_text
from quantkit.formats.exporter import ALIGNMENT
from quantkit.formats.importer import import_model
from quantkit.formats.source import Source

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp")
_BYTES_PER_LINE = 16
_LITERALS = [b" 0x%02x," % value for value in range(256)]
# The first line of both files. It is how later runs know that they may replace them, so it must never change.
_NOTICE = "/* A TFLite model, written by quantkit. */"
_ARRAY_START = """
#if defined(__GNUC__)
__attribute__((aligned({alignment})))
#elif defined(__cplusplus)
alignas({alignment})
#else
_Alignas({alignment})
#endif
const unsigned char {name}_data[] = {{
"""


def c_paths(path: PathLike) -> tuple[Path, Path]:
    """The source and the header. Either one's path, or their stem, names both."""
    given = Path(path)
    if given.is_dir() or not given.name:
        check_writable(given)  # This raises the usual error for a folder.
    if given.suffix.lower() in _SOURCE_SUFFIXES:
        return given, given.with_suffix(".h")
    if given.suffix.lower() in _HEADER_SUFFIXES:
        return given.with_suffix(".c"), given
    return Path(f"{os.fspath(given)}.c"), Path(f"{os.fspath(given)}.h")


def check_c_array(path: PathLike) -> tuple[Path, Path]:
    """Like `c_paths`, but refuse to replace anyone else's header, or a source that the user did not name."""
    source, header = c_paths(path)
    for file in [header] if source == Path(path) else [header, source]:
        if file.is_file() and not _is_ours(file):
            raise QuantkitError(
                f"Writing the C array {path} would replace {file}, which quantkit did not write. "
                "Choose another name, or move that file."
            )
    return source, header


def _is_ours(file: Path) -> bool:
    with open_text(file, errors="replace") as text:
        return text.read(len(_NOTICE)) == _NOTICE


def write_c_array(content: bytes | mmap, path: PathLike, findings: Findings) -> None:
    """Write both files whole, or neither."""
    source_path, header_path = check_c_array(path)
    name = _identifier(source_path.stem)
    model = import_model(Source("the quantized model", content))
    with together(), replacing(header_path) as header, replacing(source_path) as source:
        header.write(f"{_NOTICE}\n{header_text(name, model, findings)}".encode())
        # The source repeats the declarations, so that no file name need be written into it.
        source.write(f"{_NOTICE}\n{array_declarations(name)}".encode())
        source.write(_ARRAY_START.format(name=name, alignment=ALIGNMENT).encode())
        for start in range(0, len(content), _BYTES_PER_LINE):
            literals = [_LITERALS[value] for value in content[start : start + _BYTES_PER_LINE]]
            source.write(b" " + b"".join(literals) + b"\n")
        source.write(f"}};\nconst unsigned int {name}_size = {len(content)};\n".encode())


def _identifier(stem: str) -> str:
    """A C name made of a file's."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
