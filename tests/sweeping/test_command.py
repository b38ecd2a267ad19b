"""The sweep command: what it prints, and what it writes."""

import json
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run
from quantkit.runtime.runner import Runner
from tests.builder import Net, normal

SAMPLES = ["--data", "x.npy", "--effort", "fast", "--jobs", "1"]
ROWS = ["--scheme", "int8", "--scheme", "float16", "--weight-bits", "8"]
SWEEP = ["sweep", "model.tflite", *SAMPLES, *ROWS]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    Path("model.tflite").write_bytes(net.build(net.dense(net.input([1, 64]), 32, name="<b>out")))
    np.save("x.npy", normal(16, 64))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_row_is_made_again_by_its_flags_and_by_its_recipe(capsys):
    assert run([*SWEEP, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["output"] == "model-sweep" and [row["name"] for row in result["rows"]] == ["float", "int8", "float16"]
    row = result["rows"][2]
    for flags in (row["flags"].split(), ["--recipe", f"model-sweep/{row['recipe_file']}"]):
        assert run(["quantize", "model.tflite", *SAMPLES, *flags, "-o", "again.tflite"]) == 0
        assert Path("again.tflite").read_bytes() == Path("model-sweep", row["file"]).read_bytes()


def test_a_budget_that_nothing_meets_exits_with_1_and_keeps_the_files(capsys):
    assert run([*SWEEP, "--min-sqnr", "150", "-o", "out"]) == 1
    printed = capsys.readouterr()
    assert "The nearest is float16" in printed.err and "over budget" in printed.out and "benchmark_model" in printed.out
    assert Path("out/model.int8.tflite").is_file()


def test_it_replaces_only_what_a_sweep_wrote(monkeypatch, capsys):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert run([*SWEEP, "-o", "out"]) == 0
    assert run(["sweep", "model.tflite", *SAMPLES, "--scheme", "float16", "-o", "out"]) == 0
    assert run([*SWEEP, "--seed", "1", "-o", "out"]) == 0
    assert Path("out/notes.txt").read_text() == "mine"

    monkeypatch.setattr(Runner, "__init__", lambda *_, **__: pytest.fail("work began"))
    assert run([*SWEEP, "--recipe", "out/model.int8.recipe.toml", "-o", "out"]) == 2
    assert "would overwrite a file of --recipe" in capsys.readouterr().err
    Path("out/model.int8.tflite").write_text("edited")
    before = contents()
    for folder, message in (("out", "not as a sweep left it"), ("x.npy", "not a folder"), ("no/such", "not exist")):
        assert run([*SWEEP, "-o", folder]) == 2
        assert message in capsys.readouterr().err
    assert contents() == before


def test_the_report_and_the_cell_show_each_row_and_keep_names_as_text():
    Path("model.tflite").rename("a&b.tflite")
    settings = {"scheme": ["int8", "float16"], "weight_bits": 8, "effort": "fast", "jobs": 1}
    result = quantkit.sweep("a&b.tflite", "x.npy", report="page.html", **settings)
    page, cell = Path("page.html").read_text("utf-8"), result._repr_html_()
    assert page.count("<svg") == 2 and page.count("<circle") == 4 and "a&amp;b.int8.tflite" in page
    for text in (page, cell):
        assert f"Recommended: {result.recommended}" in text and "float16" in text and "<b>out" not in text
    assert sorted(path.name for path in Path().iterdir()) == ["a&b.tflite", "page.html", "x.npy"]
