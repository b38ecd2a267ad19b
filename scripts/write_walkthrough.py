"""Runs the examples of docs/walkthrough.md, and writes what they print into the page.

Run it as `python -m scripts.write_walkthrough`. A `console` block holds one command after a `$`, and then its output.
A `python` block's output goes into the `text` block after it. An `sh` block is run, but its output is not shown.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "walkthrough.md"

_EXAMPLE = re.compile(
    r"^```(?:sh\n(?P<quiet>.*?)|(?:console\n\$ (?P<command>[^\n]*)\n|python\n(?P<program>.*?)^```\n\n```text\n)"
    r"(?P<output>.*?))^```$",
    re.MULTILINE | re.DOTALL,
)


def _run(script: str, folder: Path) -> str:
    """Run shell commands with this checkout as `quantkit`, and return all that they print."""
    definition = f'quantkit() {{ {shlex.quote(sys.executable)} -m quantkit "$@"; }}'
    finished = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"{definition}\n{script}"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if finished.returncode:
        raise RuntimeError(f"This example failed:\n{script}\n{finished.stdout}")
    # LiteRT announces its delegate on stderr, at a place among the lines that depends on buffering.
    lines = [line for line in finished.stdout.rstrip().splitlines() if not line.startswith("INFO:")]
    return "".join(f"{line}\n" for line in lines)


def refreshed(page: str, folder: Path) -> str:
    """The page with today's output, from running its examples in order in an empty folder."""

    def refresh(example: re.Match[str]) -> str:
        if example["quiet"]:
            _run(example["quiet"], folder)
            return example[0]
        script = example["command"] or shlex.join([sys.executable, "-c", example["program"]])
        return page[example.start() : example.start("output")] + _run(script, folder) + "```"

    return _EXAMPLE.sub(refresh, page)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PAGE.write_text(refreshed(PAGE.read_text("utf-8"), Path(scratch)), "utf-8", newline="\n")
