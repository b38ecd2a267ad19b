"""What the command does with unusual streams, paths and arguments, and what --verbose shows."""

import json
import logging
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import api
from quantkit.cli.main import cli, run
from quantkit.runtime.worker import native
from tests.builder import Net, float_ops, normal, quantized
from tests.processes import start

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's devices, signals or file names")
INSPECT = ("-m", "quantkit", "inspect", "model.tflite")
MISSED_BUDGET = ("-m", "quantkit", "compare", "model.tflite", "int8.tflite", "--data", "x.npy", "--min-sqnr", "150")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    model = net.build(net.dense(net.input([1, 8]), 4))
    Path("model.tflite").write_bytes(model)
    Path("int8.tflite").write_bytes(quantized(model, normal(8, 8)))
    np.save("x.npy", normal(8, 8))
    return tmp_path


def finish(process):
    _, err = process.communicate(timeout=100)
    assert "Traceback" not in err and "Exception ignored" not in err
    return process.returncode, err


@on_linux
@pytest.mark.parametrize("arguments", [INSPECT, ("-m", "quantkit", "--help")], ids=["result", "help"])
def test_a_full_stdout_is_an_error(arguments, folder):
    with open("/dev/full", "w") as full:
        status, err = finish(start(*arguments, folder=folder, stdout=full))
    assert status == 2 and "No space left" in err


@pytest.mark.parametrize(("arguments", "status"), [(INSPECT, 0), (MISSED_BUDGET, 1)], ids=["success", "missed"])
def test_a_reader_that_leaves_does_not_change_the_status(arguments, status, folder):
    reading, writing = os.pipe()
    os.close(reading)
    process = start(*arguments, folder=folder, stdout=writing)
    os.close(writing)
    assert finish(process)[0] == status


@on_linux
def test_closed_streams(folder):
    arguments = ("-m", "quantkit", "quantize", "model.tflite", "--data", "x.npy", "-o", "out.tflite", "--verbose")
    process = start(*arguments, "--effort", "fast", folder=folder, preexec_fn=lambda: os.closerange(0, 3))
    assert finish(process)[0] == 0
    assert not float_ops(Path("out.tflite").read_bytes())


INTERRUPT_AN_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupting:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal({signal})
            except KeyboardInterrupt:
                raise ImportError("as a compiled module would report it")

sys.meta_path.insert(0, Interrupting())
sys.argv[1:] = ["demo"]
runpy.run_module("quantkit", run_name="__main__")
"""


@pytest.mark.parametrize(("module", "sent"), [("subprocess", signal.SIGINT), ("numpy", signal.SIGTERM)])
def test_an_interrupt_during_start_up(module, sent, folder):
    script = INTERRUPT_AN_IMPORT.format(module=module, signal=int(sent))
    assert finish(start("-c", script, folder=folder)) == (130, "Error: Interrupted.\n")


@pytest.mark.parametrize(
    "arguments",
    ["{}", "--{}", "inspect {}", "inspect model.tflite {}", "inspect model.tflite --{}", "inspect x --scheme {}"],
)
def test_control_characters_in_a_rejected_argument_are_escaped(arguments, capsys):
    assert run([word.format("a\x1b]0;title\x07\rb") for word in arguments.split()]) == 2
    err = capsys.readouterr().err
    assert r"a\x1b]0;title\x07\rb" in err
    assert err.replace("\n", "").isprintable()


def test_a_line_break_in_a_name_stays_text(tmp_path, capsys):
    name = "y\nError: forged\x1b[2J"
    escaped = r"y\nError: forged\x1b[2J"
    for path, gain in (("a.tflite", 1.0), ("b.tflite", 2.0)):
        net = Net()
        (tmp_path / path).write_bytes(net.build(net("COS", net("MUL", net.input([1, 4], name), gain), name=name + "2")))
    np.save(tmp_path / "fits.npy", normal(8, 4))
    np.save(tmp_path / "wide.npy", normal(8, 5))
    quantize = ["quantize", f"{tmp_path}/a.tflite", f"--output={tmp_path}/out.tflite", "--effort=fast"]
    compare = ["compare", f"{tmp_path}/a.tflite", f"{tmp_path}/b.tflite", "--min-sqnr=50"]
    for arguments, status, line_count in (
        ([*quantize, f"--data={tmp_path}/wide.npy"], 2, 1),
        ([*quantize, f"--data={tmp_path}/fits.npy", "--integer-only", "--keep-float=COS"], 2, 3),
        ([*compare, f"--data={tmp_path}/fits.npy"], 1, 2),
    ):
        assert run(arguments) == status
        lines = capsys.readouterr().err.splitlines()
        assert len(lines) == line_count
        assert any(escaped in line for line in lines)
    with pytest.warns(quantkit.QuantkitWarning, match=re.escape(escaped)):
        quantkit.compare(tmp_path / "a.tflite", tmp_path / "b.tflite", normal(8, 4))


@pytest.mark.parametrize("name", ["Zoë 模型", pytest.param(os.fsdecode(b"caf\xc3\xa9") + "\udce9", marks=on_linux)])
@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_paths_in_any_encoding(name, monkeypatch, capsys):
    # pytest would capture the log too, and cannot send such a path between its processes.
    monkeypatch.setattr(logging.getLogger("quantkit"), "propagate", False)
    Path(name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath(name))
    stem = f"{name}/{name}"
    os.rename("model.tflite", f"{stem}.tflite")
    os.rename("x.npy", f"{stem}.npy")
    inputs = [f"{stem}.tflite", "--data", f"{stem}.npy", "--jobs", "1"]
    outputs = ["-o", f"{stem}.out", "--report", f"{stem}.html", "--c-array", f"{stem}.cc", "--explorer", f"{stem}.json"]
    assert run(["quantize", *inputs, *outputs, "--save-recipe", f"{stem}.toml", "--effort", "fast", "-v"]) == 0
    assert not float_ops(Path(f"{stem}.out").read_bytes())
    capsys.readouterr()
    assert run(["compare", *inputs, f"{stem}.out", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sqnr_db"] > 30


def test_windows_gets_a_model_by_its_contents_unless_the_path_is_ascii(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert native.opens_by_path(r"C:\Users\Zoe\model.tflite")
    assert not native.opens_by_path(r"C:\Users\Zoë\model.tflite")


def test_the_summary_shortens_a_fused_name_and_the_json_keeps_it(capsys):
    name = "start/" + "block;" * 100 + "end"
    net = Net()
    Path("long.tflite").write_bytes(net.build(net.dense(net.dense(net.input([1, 8]), 8, name=name), 4)))
    command = ["quantize", "long.tflite", "--data", "x.npy", "--keep-float", "start/*", "-o", "out.tflite"]
    assert run(command) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "start/" in line)
    assert "end " in row and len(row) < 200
    assert run([*command, "--json"]) == 0
    assert name in [op["name"] for op in json.loads(capsys.readouterr().out)["ops"]]


def test_every_command_can_be_verbose():
    for command in cli.commands.values():
        assert any("--verbose" in parameter.opts for parameter in command.params)


def test_verbose_shows_our_log_on_stderr_as_text(monkeypatch, capsys):
    usual = api.inspect

    def logging_inspect(*arguments, **options):
        logging.getLogger("quantkit.plan").info("Keeping %s", "evil\x1b[2J\nname")
        logging.getLogger("quantkit.plan").debug("detail")
        logging.getLogger("other").info("foreign")
        return usual(*arguments, **options)

    monkeypatch.setattr(api, "inspect", logging_inspect)
    assert run(["inspect", "model.tflite", "--json", "--verbose"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["ops"]
    assert r"plan: Keeping evil\x1b[2J\nname" in err and "detail" not in err and "foreign" not in err
    assert run(["inspect", "model.tflite"]) == 0
    assert capsys.readouterr().err == ""


def test_the_library_logs_but_configures_nothing(caplog):
    with caplog.at_level(logging.INFO):
        quantkit.quantize("model.tflite", "x.npy", effort="fast")
    assert any(record.name.startswith("quantkit.") for record in caplog.records)
    logger = logging.getLogger("quantkit")
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)
