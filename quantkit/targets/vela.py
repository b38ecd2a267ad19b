"""Asks Arm's Vela compiler which ops an Ethos-U NPU leaves to the CPU."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.formats.importer import import_model
from quantkit.formats.source import open_source
from quantkit.graph.model import Model
from quantkit.targets.deployment import CpuOp

ACCELERATOR = "ethos-u55-128"
NPU_OP = "ethos-u"
_SECONDS = 1800
_REASON = re.compile(r"operator: (\w+), ofm: '(.*)'\nReason: (.*)")


def is_installed() -> bool:
    return importlib.util.find_spec("ethosu") is not None


def compile_for_npu(path: Path, folder: Path) -> tuple[Model, tuple[CpuOp, ...]]:
    """The compiled model, and its ops that are not the NPU's. Exit status 0 says nothing about those."""
    options = [f"--accelerator-config={ACCELERATOR}", f"--output-dir={folder}"]
    command = [sys.executable, "-P", "-m", "ethosu.vela", str(path), *options]
    remedy = "Use --target micro to run the model on the CPU alone."
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise QuantkitError(f"Vela did not finish in {_SECONDS} s. {remedy}") from error
    said, compiled = (done.stdout + done.stderr).decode(errors="replace").strip(), folder / f"{path.stem}_vela.tflite"
    if done.returncode or not compiled.exists():
        last = said.rpartition("\n")[2][:300]
        raise QuantkitError(f"Vela cannot compile the quantized model (status {done.returncode}: {last}). {remedy}")
    model = import_model(open_source(compiled.read_bytes()))
    reasons = {(kind, name): reason for kind, name, reason in _REASON.findall(said)}
    left = (op for op in model.ops() if op.type != NPU_OP)
    return model, tuple(CpuOp(op.type, op.name, reasons.get((op.type, op.name), "")) for op in left)
