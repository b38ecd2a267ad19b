from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

from quantkit.cli.sample_options import prepared_like, sample_options
from quantkit.data.arguments import by_entry
from quantkit.data.feed import Feed
from quantkit.data.options import Arguments
from quantkit.errors import QuantkitError
from tests.data.feeding import entry, labels, port, program, program_of, ramp, values

TWO = program_of(
    entry(port("x", (1, 4)), port("net/in:0", (1, 4)), signature="encode"),
    entry(port("x", (1, 4)), signature="decode"),
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", ramp(2, 4))
    np.save("b.npy", -ramp(2, 4))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.npy", {None: "a.npy"}),
        ("decode/=a.npy", {1: "a.npy"}),
        ("decode/a.npy", {1: "a.npy"}),
        ("decode/x=a.npy", {1: {"x": "a.npy"}}),
        ("net/in:0=a.npy", {0: {"net/in:0": "a.npy"}}),
        ("encode/net/in:0=k=v/a.npy", {0: {"net/in:0": "k=v/a.npy"}}),
    ],
)
def test_forms(text, expected):
    assert by_entry([text], TWO.entries) == expected


def test_an_existing_path_wins():
    Path("decode").mkdir()
    Path("decode/x=a.npy").touch()
    assert by_entry(["decode/x=a.npy"], TWO.entries) == {None: "decode/x=a.npy"}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["x=a.npy"], "fits the signatures encode, decode"),
        (["y=a.npy"], "no input y.*decode/x"),
        (["decode/=a.npy", "decode/=b.npy"], "same input"),
        (["encode/x=a.npy"], "net/in:0"),
        (["decode/x=gone.npy"], "gone.npy do not exist"),
    ],
)
def test_unclear_arguments(texts, message):
    with pytest.raises(QuantkitError, match=message):
        list(Feed(Arguments(tuple(texts)), TWO))


def parsed(*arguments):
    command = click.command()(sample_options(lambda data: data))
    return CliRunner().invoke(command, arguments, standalone_mode=False)


def test_flags_become_one_value():
    np.save("y.npy", [1, 2])
    sources = ["--data", "net/in:0=b.npy", "--data", "encode/x=a.npy", "--data", "decode/=b.npy"]
    samples = list(Feed(parsed(*sources, "--labels", "y.npy").return_value, TWO))
    assert [sample.entry for sample in samples] == [0, 0, 1, 1]
    np.testing.assert_array_equal(values(samples[:2], 1), -ramp(2, 4))
    assert labels(samples) == [1, 2, 1, 2]
    assert parsed().return_value is None
    assert isinstance(parsed("--bgr").exception, click.UsageError)
    assert isinstance(parsed("--data", "a.npy", "--mean", "red").exception, click.BadParameter)


def test_a_second_flag_shares_the_preprocessing_but_not_the_labels():
    data = parsed("--data", "a.npy", "--mean", "1, 2,3,4", "--labels", "y.npy").return_value
    samples = list(Feed(prepared_like(data, ["b.npy"]), program((1, 4))))
    np.testing.assert_array_equal(values(samples), -ramp(2, 4) - [1, 2, 3, 4])
    assert labels(samples) == [None, None]


def test_a_function_in_a_file(capsys):
    Path("own").mkdir()
    Path("own/neighbour_of_script.py").write_text("STEP = 4")
    Path("own/make.py").write_text(
        "import numpy as np\nfrom neighbour_of_script import STEP\n"
        "def rows():\n    for n in range(2):\n        print('busy')\n        yield [np.arange(4) + STEP * n]\n"
        "def broken():\n    yield 1 / 0\n"
    )
    model = program((1, 4))
    for text in ("own/make.py:rows", "x=own/make.py:rows"):
        np.testing.assert_array_equal(values(Feed(Arguments((text,)), model)), ramp(2, 4))
    assert capsys.readouterr().out == ""
    for name, message in (
        (":broken", "line 8: ZeroDivisionError"),
        (":row", "has rows, broken"),
        ("", "which function"),
    ):
        with pytest.raises(QuantkitError, match=message):
            list(Feed("own/make.py" + name, model))
