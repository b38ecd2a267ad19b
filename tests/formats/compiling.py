"""Compiles and runs the C that quantkit writes, with every warning an error."""

import shutil
import subprocess

import pytest


def compile_and_run(folder, *arguments, runs=True):
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    subprocess.run(
        ["c++", "-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Werror", *arguments, "-o", "main"],
        cwd=folder,
        check=True,
    )
    return subprocess.run([folder / "main"], capture_output=True, check=True).stdout if runs else b""
