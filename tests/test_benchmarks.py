import importlib.util
import os
import shutil
import sys

import pytest
from click.testing import CliRunner

from quantkit import demo

pytest.importorskip("psutil")
PEER_PYTHON = os.environ.get("QUANTKIT_PEER_PYTHON")


@pytest.mark.parametrize("tool", ["fast", "litert-quantizer", "tensorflow"])
def test_the_benchmark_scores_each_tool_on_a_folder(tmp_path, tool):
    from benchmarks.run import main

    python = PEER_PYTHON if PEER_PYTHON and tool == "litert-quantizer" else sys.executable
    if tool != "fast" and python == sys.executable and not importlib.util.find_spec(tool.replace("-", "_")):
        pytest.skip("needs the peers extra")
    _, calibration, test = demo.unpack(tmp_path)
    for path in (calibration, test):
        shutil.move(path, tmp_path / f"digits.{path.name}")
    result = CliRunner().invoke(main, [str(tmp_path), "--tool", tool, "--peer-python", python])
    float_top1, top1, int8, _, sqnr, unit, kilobytes = result.stdout.splitlines()[1].split(tool)[1].split()[:7]
    assert float(float_top1) - float(top1) < 2 and float(int8) == 100
    assert unit == "dB" and float(sqnr) > 15 and int(kilobytes) < 60
