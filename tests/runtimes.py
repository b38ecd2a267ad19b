"""The optional runtimes, for tests that skip without them."""

import importlib.util
import os
from dataclasses import replace

import pytest

# tflite-runtime needs numpy 1, so `make test-all` gives it an environment of its own.
OLD_PYTHON = os.environ.get("TFLITE_RUNTIME_PYTHON", "")
_PACKAGES = {"litert": "ai_edge_litert", "tflite-runtime": "tflite_runtime", "micro": "tflite_micro", "vela": "ethosu"}


def python_for(runtime):
    """The `runtime_python` that has it. Skips the test if none does."""
    if runtime == "tflite-runtime" and OLD_PYTHON:
        return os.path.abspath(OLD_PYTHON)
    if not importlib.util.find_spec(_PACKAGES.get(runtime, runtime)):
        assert not os.environ.get("EXPECT_ALL_EXTRAS"), f"{runtime} is not installed"
        pytest.skip(f"{runtime} is not installed")
    return None


def on(runtime, program, xnnpack=True):
    return replace(program, runtime=runtime, python=python_for(runtime) or "", xnnpack=xnnpack)
