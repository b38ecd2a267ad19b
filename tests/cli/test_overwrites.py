"""No output can take the place of an input, or of another output."""

import errno
import itertools
import os
import sys
from pathlib import Path

import click
import numpy as np
import pytest

import quantkit
from quantkit.cli.main import cli, run
from quantkit.cli.outputs import OutputFile
from quantkit.runtime.runner import Runner
from tests.builder import Net, normal

QUANTIZE = ["quantize", "model.tflite", "--effort", "fast", "--jobs", "1"]
# Some outputs must have a certain suffix.
SUFFIXES = {"--report": ".html", "--explorer": ".json", "--c-array": ".cc"}
with_symlinks = pytest.mark.skipif(sys.platform == "win32", reason="Windows needs privileges for symbolic links")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    Path("model.tflite").write_bytes(net.build(net.dense(net.input([1, 8], "features"), 4)))
    Path("rows/deep").mkdir(parents=True)
    for number, row in enumerate(normal(4, 8)):
        np.save(f"rows/deep/{number}.npy", row)
    np.save("x.npy", normal(8, 8))


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Runner, "__init__", lambda *_, **__: pytest.fail("work began"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def flag_of(parameter):
    return max(parameter.opts, key=len)


def outputs_of(command):
    return [parameter for parameter in command.params if isinstance(parameter.type, OutputFile)]


def inputs_of(command):
    """The arguments, and the flags that say in their help that they take a file."""
    for parameter in command.params:
        takes_file = any(word in (parameter.metavar or "") for word in ("FILE", "PATH", "MODEL"))
        if (takes_file or isinstance(parameter, click.Argument)) and parameter not in outputs_of(command):
            yield parameter


def command_line(command, given):
    """With a file of its own for each required parameter that is not given."""
    words = [command.name]
    for parameter in command.params:
        if parameter in given or parameter.required:
            value = given.get(parameter, f"{parameter.name}.tflite")
            words += [value] if isinstance(parameter, click.Argument) else [flag_of(parameter), value]
    return words


def every_pair():
    for command in cli.commands.values():
        for output, other in itertools.product(outputs_of(command), [*inputs_of(command), *outputs_of(command)]):
            if output is not other:
                yield command, output, other


@pytest.mark.parametrize(
    "link", [pytest.param(os.symlink, marks=with_symlinks), os.link], ids=["symbolic link", "hard link"]
)
def test_every_pair_of_an_output_and_another_file(link, no_work, capsys):
    walked = set()
    for command, output, other in every_pair():
        name = f"{command.name}-{output.name}-{other.name}"
        precious = Path(name + SUFFIXES.get(flag_of(other), ".toml"))
        precious.write_text("precious")
        alias = Path(f"{name}-link" + SUFFIXES.get(flag_of(output), ".out"))
        link(precious, alias)
        assert run(command_line(command, {output: str(alias), other: str(precious)})) == 2, name
        assert "would overwrite" in capsys.readouterr().err, name
        assert precious.read_text() == "precious"
        walked.add((command.name, flag_of(output), flag_of(other)))
    for command, output, other in itertools.product(
        ["quantize", "tune"],
        ["--output", "--c-array", "--save-recipe", "--report", "--explorer"],
        ["model", "--data", "--labels", "--class-names", "--recipe", "--runtime-python", "--vela-config"],
    ):
        assert (command, output, other) in walked
    assert {("quantize", "--output", "--stats"), ("calibrate", "--output", "--data")} <= walked


def test_a_flag_that_says_it_writes_a_file_is_marked_as_an_output():
    for command in cli.commands.values():
        for parameter in inputs_of(command):
            assert not (getattr(parameter, "help", "") or "").startswith(("Write", "Also write", "Save")), parameter


@pytest.mark.parametrize(
    "arguments",
    [
        "--data x.npy -o x.npy",
        "--data ./x.npy -o rows/../x.npy",
        "--data features=x.npy -o x.npy",
        "--data serving_default/features=x.npy -o x.npy",
        "--data serving_default/x.npy -o x.npy",
        "--data ~/x.npy -o x.npy",
        "--data rows -o rows/deep/2.npy",
        "--data list.txt -o rows/deep/1.npy",
        "--data loader.py:samples -o loader.py",
        "--data x.npy --recipe recipe.toml -o vela.ini",
        "--data x.npy --target board.toml -o board.toml",
        "--data x.npy -o new.html --report ./new.html",
        "--data x.npy -o new.h --c-array new.cc",
    ],
)
def test_files_that_are_named_indirectly(arguments, no_work, capsys, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    Path("list.txt").write_text("rows/deep/0.npy\nrows/deep/1.npy\n")
    Path("recipe.toml").write_text('version = 1\ntarget = "ethos-u"\nvela_config = "vela.ini"\n')
    for name in ("loader.py", "vela.ini", "board.toml"):
        Path(name).write_text("# precious")
    before = contents()
    assert run([*QUANTIZE, *arguments.split()]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("flags", ["--recipe out.recipe.toml", "--labels out.tradeoff.csv"])
def test_the_files_that_tune_writes_beside_its_output(flags, no_work, capsys):
    Path(flags.split()[1]).write_text("version = 1\n")
    assert run(f"tune model.tflite --data x.npy --min-sqnr 20 -o out.tflite {flags}".split()) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_the_files_of_a_saved_model(no_work, capsys):
    Path("saved/variables").mkdir(parents=True)
    Path("saved/variables/variables.index").write_text("precious")
    assert run(["quantize", "saved", "-o", "saved/variables/variables.index"]) == 2
    assert "would overwrite the model" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--data", "--labels", "--tokenizer"])
@pytest.mark.parametrize("name", ["0.txt", "text.jsonl", "mask.png", "tokenizer.json", "spiece.model", "notes"])
def test_any_other_file_inside_an_input_folder(flag, name, no_work, capsys):
    Path("rows/deep", name).write_text("precious")
    assert run([*QUANTIZE, flag, "rows", "-o", f"rows/deep/{name}"]) == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["quantize -o rows/out.tflite", "quantize -o rows/out.q8", "calibrate -o rows/out.calibration"]
)
def test_an_earlier_output_among_the_samples_may_be_replaced(command):
    for _ in range(2):
        assert run([*command.split(), "model.tflite", "--data", "rows", "--jobs", "1"]) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: quantkit.quantize("model.tflite", {"features": Path("x.npy")}, explorer="link.json"),
        lambda: quantkit.quantize("x.npy", "rows", explorer="link.json"),
        lambda: quantkit.quantize("model.tflite", "rows", stats="x.npy", explorer="link.json"),
        lambda: quantkit.tune("model.tflite", "rows", min_sqnr=9, validation=["x.npy"], report="link.html"),
        lambda: quantkit.compare("model.tflite", "x.npy", "rows", report="link.html"),
        lambda: quantkit.compare(b"", b"", quantkit.Samples("rows", labels="x.npy"), report="link.html"),
        lambda: quantkit.compare(b"", b"", "rows", report="link.html", explorer="link.json"),
    ],
)
def test_reports_in_python(call, no_work):
    os.link("x.npy", "link.html")
    os.link("x.npy", "link.json")
    with pytest.raises(quantkit.QuantkitError, match="would overwrite"):
        call()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
@pytest.mark.parametrize("missing", [None, "O_TMPFILE", "link"])
def test_a_replaced_file_keeps_its_permissions(mode, missing, monkeypatch):
    def no_links(*_, **__):
        raise PermissionError

    if missing == "link":
        monkeypatch.setattr(os, "link", no_links)
    elif missing:
        monkeypatch.delattr(os, missing, raising=False)
    path = Path("recipe.toml")
    path.touch()
    path.chmod(mode)
    quantkit.Recipe(seed=7).save(path)
    assert path.stat().st_mode & 0o777 == mode
    assert quantkit.Recipe.load(path).seed == 7


EVERY_OUTPUT = "-o out.tflite --c-array kws.cc --save-recipe r.toml --report r.html --effort fast --jobs 1"


@pytest.mark.parametrize("command", ["quantize", "tune --min-sqnr 10"])
@pytest.mark.parametrize("failing", ["fsync", "replace"])
@pytest.mark.parametrize("has_links", [True, False])
def test_all_outputs_are_written_or_none(command, failing, has_links, monkeypatch, capsys):
    for name in ("out.tflite", "r.html"):
        Path(name).write_bytes(b"precious")
    before = contents()
    works = getattr(os, failing)
    calls = itertools.count(1)

    def fails_on_the_fourth_file(*arguments):
        if next(calls) == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return works(*arguments)

    def no_link(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, failing, fails_on_the_fourth_file)
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    assert run([*command.split(), "model.tflite", "--data", "x.npy", *EVERY_OUTPUT.split()]) == 2
    assert "No space left on device. Any existing file is intact." in capsys.readouterr().err
    assert contents() == before
