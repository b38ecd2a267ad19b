import shutil
import subprocess
from pathlib import Path

import pytest

from quantkit import QuantkitError
from quantkit.formats.c_array import c_paths, resolver_lines, write_c_array

CONTENT = bytes(range(256)) + b"tail"
_MAIN = """
#include <stdint.h>
#include <stdio.h>
#include "copy.h"
#include "copy.h"
int main(void) { return fwrite(NAME_data, 1, NAME_size, stdout) != NAME_size || (uintptr_t)NAME_data % 16; }
"""


@pytest.mark.parametrize(
    ("file", "name", "source_language", "main_language"),
    [("kws.c", "kws", "c", "c++"), ('2 "é" * model.v1.cc', "model_2_model_v1", "c++", "c")],
)
def test_array_compiles_and_holds_the_bytes(tmp_path, file, name, source_language, main_language):
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    write_c_array(CONTENT, tmp_path / file)
    shutil.copy((tmp_path / file).with_suffix(".h"), tmp_path / "copy.h")
    (tmp_path / "main").write_text(_MAIN.replace("NAME", name))
    sources = ["-x", source_language, file, "-x", main_language, "main"]
    subprocess.run(
        ["c++", "-Wall", "-Wextra", "-pedantic", "-Werror", *sources, "-o", "dump"], cwd=tmp_path, check=True
    )
    assert subprocess.run([tmp_path / "dump"], capture_output=True, check=True).stdout == CONTENT


@pytest.mark.parametrize(
    ("given", "source", "header"), [("m.cpp", "m.cpp", "m.h"), ("m.h", "m.c", "m.h"), ("m.v2", "m.v2.c", "m.v2.h")]
)
def test_either_file_names_both(given, source, header):
    assert c_paths(given) == (Path(source), Path(header))


def test_folder_is_refused(tmp_path):
    with pytest.raises(QuantkitError, match="folder"):
        c_paths(tmp_path)


def test_resolver_methods_have_micros_spelling():
    lines = resolver_lines(["L2_POOL_2D", "PADV2", "SELECT_V2", "SPACE_TO_BATCH_ND", "ethos-u", 'my"op'])
    assert [line.removeprefix("resolver.Add") for line in lines[1:]] == [
        "L2Pool2D();",
        "PadV2();",
        "SelectV2();",
        "SpaceToBatchNd();",
        "EthosU();",
        'Custom("my\\"op", your_registration);',
    ]
