import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "test_plain.py": "import pytest\ndef test_passes(): pass\ndef test_skips(): pytest.skip()",
    "test_at_import.py": "import importlib.util\nimportlib.util.find_spec('an_extra')\ndef test_passes(): pass",
    "test_later.py": "import importlib.util\ndef test_1(): pass\ndef test_2(): importlib.util.find_spec('an_extra')",
    "test_program.py": "import subprocess, sys\ndef test_starts(): subprocess.run([sys.executable, '-c', ''])",
}


@pytest.mark.slow
def test_only_what_passed_and_could_not_meet_an_extra_is_left_out(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def output_with(option):
        command = [sys.executable, "-m", "pytest", tmp_path, "-q", "-p", "tests.repeats", f"--rootdir={tmp_path}"]
        command.append(f"{option}={tmp_path / 'settled'}")
        return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True).stdout

    output_with("--write-settled")
    assert (tmp_path / "settled").read_text() == "test_plain.py::test_passes"
    assert "4 passed, 1 skipped, 1 deselected" in output_with("--skip-settled")
