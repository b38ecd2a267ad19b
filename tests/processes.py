"""quantkit in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.builder import Net

ROOT = Path(__file__).parent.parent


def start(*arguments, folder, **options):
    """Python in `folder`, with its scratch files in `folder`/scratch."""
    (folder / "scratch").mkdir(exist_ok=True)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "TMPDIR": str(folder / "scratch")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, **pipes | options)


def wait_until(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise AssertionError("it never happened")


def endless_model():
    net = Net()
    x = net.dense(net.input([1, 4]), 4)
    test = net.function([x], lambda inner, value: [inner("LESS", 0, 1, dtype="bool")])
    body = net.function([x], lambda inner, value: [inner("TANH", value)])
    return net.build(net("WHILE", x, condSubgraphIndex=test, bodySubgraphIndex=body))
