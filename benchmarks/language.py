"""How time and memory grow with the blocks of a generated decoder: `python -m benchmarks.language`."""

import contextlib
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import psutil

_VOCABULARY = 8192
_SAMPLING_SECONDS = 0.2


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    private_mib: float
    """The peak over the whole process tree, without the pages of mapped files."""


def usage_of(command: list[str]) -> Usage:
    """It needs Linux, where psutil tells mapped pages from the others."""
    start = time.perf_counter()
    root = psutil.Popen(command, stdout=subprocess.DEVNULL)
    cpu_seconds = {}
    peak = 0
    while root.poll() is None:
        private = 0
        with contextlib.suppress(psutil.Error):
            for process in (root, *root.children(recursive=True)):
                memory = process.memory_info()
                private += memory.rss - memory.shared
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        peak = max(peak, private)
        time.sleep(_SAMPLING_SECONDS)
    if root.returncode:
        raise click.ClickException("quantkit failed.")
    return Usage(time.perf_counter() - start, sum(cpu_seconds.values()), peak / 2**20)


def write_decoder(path: Path, blocks: int, width: int) -> None:
    """The tests' decoder, at a larger size."""
    tiny = importlib.import_module("tests.language.decoders").Tiny
    path.write_bytes(tiny(blocks=blocks, width=width, vocabulary=_VOCABULARY, context=256, prefill=64).build())


@click.command()
@click.option("--blocks", default=3, show_default=True, help="Of the smaller decoder. The other has ten times as many.")
@click.option("--width", default=512, show_default=True)
@click.option("--windows", default=52, show_default=True)
def main(blocks: int, width: int, windows: int) -> None:
    """Quantize two decoders to 4 bits in blocks of 32, with random tokens as their text."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.tflite")
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(0, _VOCABULARY, (windows, 256)))
        command = [sys.executable, "-m", "quantkit", "quantize", str(model), "-o", f"{folder}/out.tflite"]
        command += ["--scheme", "dynamic", "--weight-bits", "4", "--block-size", "32"]
        command += ["--data", str(tokens), "--samples", "0"]
        for count in (blocks, 10 * blocks):
            write_decoder(model, count, width)
            usage = usage_of(command)
            print(
                f"{count} blocks, {model.stat().st_size / 1e6:.0f} MB: {usage.seconds:.0f} s, "
                f"{usage.cpu_seconds:.0f} s of CPU, {usage.private_mib:.0f} MiB beyond mapped files"
            )


if __name__ == "__main__":
    main()
