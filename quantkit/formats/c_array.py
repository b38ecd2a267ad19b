"""C for a device that has no file system: the model as an array, and the calls that register its ops."""

import json
import os
import re
from collections.abc import Sequence
from mmap import mmap
from pathlib import Path

from quantkit.files import PathLike, check_writable, replacing
from quantkit.formats.exporter import ALIGNMENT
from quantkit.graph.codes import OP_CODES

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp")
_ROW = 16
_LITERALS = [b" 0x%02x," % value for value in range(256)]
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "CIRCULAR_BUFFER": "CircularBuffer",
    "ethos-u": "EthosU",
}
_DECLARATIONS = """\
#ifdef __cplusplus
extern "C" {{
#endif
extern const unsigned char {name}_data[];
extern const unsigned int {name}_size;
#ifdef __cplusplus
}}
#endif
"""
_NOTICE = "/* A TFLite model, written by quantkit. */\n"
# The source repeats the declarations, so that no file name need be written into it.
_SOURCE_START = """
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
        check_writable(given)
    if given.suffix.lower() in _SOURCE_SUFFIXES:
        return given, given.with_suffix(".h")
    if given.suffix.lower() in _HEADER_SUFFIXES:
        return given.with_suffix(".c"), given
    return Path(f"{os.fspath(given)}.c"), Path(f"{os.fspath(given)}.h")


def write_c_array(content: bytes | mmap, path: PathLike) -> None:
    source_path, header_path = c_paths(path)
    name = re.sub(r"[^A-Za-z0-9]+", "_", source_path.stem).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    declarations, guard = _DECLARATIONS.format(name=name), f"{name.upper()}_DATA_H"
    with replacing(header_path) as header, replacing(source_path) as source:
        header.write(f"{_NOTICE}#ifndef {guard}\n#define {guard}\n\n{declarations}\n#endif\n".encode())
        source.write((_NOTICE + declarations + _SOURCE_START.format(name=name, alignment=ALIGNMENT)).encode())
        for start in range(0, len(content), _ROW):
            source.write(b" " + b"".join([_LITERALS[value] for value in content[start : start + _ROW]]) + b"\n")
        source.write(f"}};\nconst unsigned int {name}_size = {len(content)};\n".encode())


def resolver_lines(op_types: Sequence[str]) -> list[str]:
    lines = [f"tflite::MicroMutableOpResolver<{len(op_types)}> resolver;"]
    for op_type in op_types:
        if op_type in _IRREGULAR_METHODS or op_type in OP_CODES:
            lines.append(f"resolver.Add{_IRREGULAR_METHODS.get(op_type) or op_type.title().replace('_', '')}();")
        else:
            lines.append(f"resolver.AddCustom({json.dumps(op_type)}, your_registration);")
    return lines
