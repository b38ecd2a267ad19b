"""Signals and full disks, in real processes."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.builder import Net, float_ops, normal
from tests.processes import endless_model, start, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
QUANTIZE = ("-m", "quantkit", "quantize", "model.tflite", "--data", "x.npy", "-o", "out.tflite", "--jobs", "2")


def prepare(folder, model, width):
    (folder / "model.tflite").write_bytes(model)
    (folder / "out.tflite").write_bytes(b"precious")
    np.save(folder / "x.npy", normal(100, width))


def assert_untouched(folder):
    wait_until(lambda: not os.listdir(folder / "scratch"))
    assert sorted(os.listdir(folder)) == ["model.tflite", "out.tflite", "scratch", "x.npy"]
    assert (folder / "out.tflite").read_bytes() == b"precious"


def read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def busy_children(parent):
    tasks = Path(f"/proc/{parent}/task").iterdir()
    children = [child for task in tasks for child in read(task / "children").split()]
    return children if len(children) == 2 and all(".tflite" in read(f"/proc/{c}/maps") for c in children) else None


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
def test_a_signal_leaves_no_file_and_no_child(sent, tmp_path):
    prepare(tmp_path, endless_model(), 4)
    # A shell's background job, which the tests may be, ignores Ctrl-C.
    process = start(*QUANTIZE, folder=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        children = wait_until(lambda: busy_children(process.pid))
        process.send_signal(sent)
        _, err = process.communicate(timeout=60)
    finally:
        process.kill()
    if sent != signal.SIGKILL:
        assert process.returncode == 130 and "Interrupted" in err and "Traceback" not in err
    wait_until(lambda: not any(read(f"/proc/{child}/maps") for child in children))
    assert_untouched(tmp_path)


def dense():
    net = Net()
    return net.build(net.dense(net.input([1, 128]), 128))


def limit_files(size):
    import resource

    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_scratch_folder(tmp_path):
    prepare(tmp_path, dense(), 128)
    process = start("-B", *QUANTIZE, folder=tmp_path, preexec_fn=limit_files(10_000))
    _, err = process.communicate(timeout=60)
    assert process.returncode == 2 and "scratch files" in err and "TMPDIR" in err and "Traceback" not in err
    assert_untouched(tmp_path)


WRITE = """
import os, signal
from quantkit.files import replacing
with replacing("out.tflite") as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("full", [False, True], ids=["killed", "full disk"])
def test_a_write_that_does_not_finish(full, tmp_path):
    prepare(tmp_path, b"", 1)
    process = start("-B", "-c", WRITE, folder=tmp_path, preexec_fn=limit_files(10_000) if full else None)
    _, err = process.communicate(timeout=60)
    assert "Any existing file is intact" in err if full else process.returncode == -signal.SIGKILL
    assert_untouched(tmp_path)


def test_a_script_needs_no_main_guard_and_no_tensorflow(tmp_path):
    prepare(tmp_path, dense(), 128)
    (tmp_path / "script.py").write_text(
        "import sys, numpy, quantkit\n"
        "print('started')\n"
        "def representative_dataset():\n"
        "    for row in numpy.load('x.npy'):\n"
        "        yield [row[None]]\n"
        "quantkit.quantize('model.tflite', representative_dataset).save('out.tflite')\n"
        "assert not {'tensorflow', 'distributed'} & sys.modules.keys()\n"
    )
    process = start("script.py", folder=tmp_path)
    assert process.communicate(timeout=60) == ("started\n", "") and process.returncode == 0
    assert not float_ops((tmp_path / "out.tflite").read_bytes())
