"""Finds the optional runtimes, in this environment or in another."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.errors import QuantkitError, listed
from quantkit.files import PathLike
from quantkit.runtime.program import Program
from quantkit.runtime.worker.engines import RUNTIME_MODULES

RUNTIMES = tuple(RUNTIME_MODULES)
INEXACT_RUNTIMES = ("gpu",)
"""These compute even a float model in float16, so they cannot give the reference outputs."""
# Importing numpy from a cold network drive, or under an emulator, can take this long.
_PROBE_SECONDS = 60
_PROBE = """
import importlib.util, sys
if importlib.util.find_spec(sys.argv[1]):
    import numpy
    print("quantkit found numpy", numpy.__version__)
"""
_REQUIREMENTS = {
    "litert": "ai-edge-litert",
    "tflite-runtime": 'tflite-runtime "numpy<2"',
    "tensorflow": "tensorflow",
    "micro": "tflite-micro",
    "gpu": "ai-edge-litert",
}


def install_hint(extra: str) -> str:
    if extra == "tflite-runtime":
        return (
            f"Run `pip install {_REQUIREMENTS[extra]}` in an environment of its own, and give it as --runtime-python."
        )
    hint = f'From a clone of quantkit: pip install ".[{extra}]"'
    if extra in ("micro", "ethos-u") and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"{hint}. On this platform that leaves TFLite Micro out, since it is built only for Linux on x86-64."
    return hint


def find_runtime(runtime: str, python: PathLike | None) -> str | None:
    """The Python that has it: empty for our own, or None if ours lacks it. A Python that was named must have it."""
    if runtime not in RUNTIMES:
        raise QuantkitError(f"runtime must be one of {listed(RUNTIMES)}, not {runtime!r}.")
    package = RUNTIME_MODULES[runtime].partition(".")[0]
    if python is None:
        return "" if importlib.util.find_spec(package) and _suits(runtime, np.__version__) else None
    executable = _executable(python)
    try:
        probe = subprocess.run(
            [executable, "-c", _PROBE, package], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise QuantkitError(f"Cannot run {python}. Give --runtime-python the path of a Python.") from error
    _, found, version = probe.stdout.decode(errors="replace").partition("quantkit found numpy ")
    if not found or not _suits(runtime, version):
        raise QuantkitError(
            f"{python} is not a Python with a working {runtime}. Run `pip install {_REQUIREMENTS[runtime]}` there, "
            "or choose the runtime that it has with --target or --runtime."
        )
    return executable


def _suits(runtime: str, numpy_version: str) -> bool:
    """tflite-runtime was built against numpy 1, and fails to load beside numpy 2."""
    return runtime != "tflite-runtime" or numpy_version.startswith("1.")


def _executable(python: PathLike) -> str:
    """The program that the user means by a virtual environment's folder, a path or a command's name."""
    path = os.path.expanduser(python)
    candidates = [Path(path, "bin", "python"), Path(path, "Scripts", "python.exe"), path]
    for candidate in candidates:
        if found := shutil.which(str(candidate)):
            return os.path.abspath(found)  # Following the link would leave its virtual environment.
    raise QuantkitError(f"There is no Python at {python}. Give --runtime-python a Python, or a virtual environment.")


def moved_to(program: Program, runtime: str, python: PathLike | None) -> Program:
    """The same program on another runtime, which must be installed."""
    if (found := find_runtime(runtime, python)) is None:
        raise QuantkitError(f"The runtime {runtime} is not installed. {install_hint(runtime)}")
    return replace(program, runtime=runtime, python=found)
