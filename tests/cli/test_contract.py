"""Exit codes, JSON, and what bad input does."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from quantkit.cli.main import run
from tests.builder import Net, normal, quantized

QUANTIZE = "quantize model.tflite --data x.npy -o out.tflite --effort fast"
COMPARE = "compare model.tflite int8.tflite --data x.npy"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    net, x = Net(), normal(16, 8)
    model = net.build(net.dense(net.input([1, 8], "features"), 4))
    monkeypatch.chdir(tmp_path)
    files = {
        "model.tflite": model,
        "int8.tflite": quantized(model, x),
        "out.tflite": b"precious",
        "text.tflite": b"hello, this is not a model",
        "empty.tflite": b"",
        "cut.tflite": model[: len(model) // 2],
        "nearly.tflite": model[:-4],
        "lfs.tflite": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n",
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    for name, values in {"x": x, "wide": normal(16, 9), "none": x[:0], "nan": np.where(x > 2, np.nan, x)}.items():
        np.save(name, values)
    np.savez("misnamed", image=x, other=x)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model.tflite", "absent.tflite", "No such file"),
        ("model.tflite", ".", "Is a directory"),
        ("model.tflite", "text.tflite", "not a TFLite model"),
        ("model.tflite", "empty.tflite", "is empty"),
        ("model.tflite", "cut.tflite", "cut short"),
        ("model.tflite", "nearly.tflite", "cut short"),
        ("model.tflite", "lfs.tflite", "git lfs pull"),
        ("model.tflite", "int8.tflite", "already fully quantized"),
        ("x.npy", "wide.npy", "[1, 8]"),
        ("x.npy", "misnamed.npz", "features"),
        ("x.npy", "none.npy", "no samples"),
        ("x.npy", "nan.npy", "NaN"),
        ("--data x.npy", "", "--data"),
        ("--data x.npy", "--stats x.npy", "not a statistics file"),
        ("out.tflite", "absent/out.tflite", "does not exist"),
        ("out.tflite", "fresh/", "a folder"),
        ("out.tflite", "x" * 300, "too long"),
        ("out.tflite", "model.tflite", "overwrite the model"),
        ("fast", "fast --input-range 0,255", "--io"),
        ("fast", "fast --io int8 --input-range 255", "two numbers"),
        ("fast", "fast --jobs 0", "1 or more"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_gets_a_short_message_and_changes_nothing(old, new, cause, capsys):
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    assert run([*QUANTIZE.replace(old, new).split(), "--json"]) == 2
    out, err = capsys.readouterr()
    assert cause in err and cause in json.loads(out)["error"] and len(err) < 700
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize(
    ("command", "field"),
    [
        (QUANTIZE, "comparison"),
        ("calibrate model.tflite --data x.npy -o stats --progress", "tensors"),
        (COMPARE, "sqnr_db"),
        ("inspect int8.tflite", "ops"),
        ("demo", "compare"),
    ],
    ids=lambda text: text.split()[0],
)
def test_with_json_stdout_is_one_strict_document(command, field, capsys):
    assert run([*command.split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out, parse_constant=pytest.fail)[field]
    assert ("Calibrating" in err) == ("--progress" in command)


@pytest.mark.parametrize(("budget", "status"), [(20, 0), (90, 1)])
def test_a_missed_budget_exits_with_1(budget, status):
    assert run([*COMPARE.split(), "--min-sqnr", str(budget)]) == status


def test_integer_ports_are_printed_with_their_scales(capsys):
    assert run([*QUANTIZE.split(), "--io", "uint8", "--input-range", "-64,63.5"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "features" in line]
    assert "uint8" in line and line.split()[-2:] == ["0.5", "128"]


def test_a_result_far_from_the_float_model_is_written_with_a_loud_warning(capsys):
    assert run([*QUANTIZE.split(), "--io", "int8", "--input-range", "0,0.01"]) == 1
    printed = capsys.readouterr()
    assert "FAR FROM" in printed.err and printed.out.splitlines()[0].endswith("It is DAMAGED.")
    assert Path(printed.out.split()[1].rstrip(":")).stat().st_size
