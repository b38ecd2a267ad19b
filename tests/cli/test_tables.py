"""Tables fit the terminal's width, and stay whole in a pipe."""

import sys

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from quantkit.cli.columns import table_lines
from quantkit.cli.main import run
from tests.builder import Net, normal, quantized

NAME = "model/activation_{0}/Relu;model/batch_normalization_{0}/FusedBatchNormV3;model/depthwise_conv2d/depthwise"
CELLS = st.text("ab1 _\N{CJK UNIFIED IDEOGRAPH-5C64}", max_size=70)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    net = Net()
    x = net.input((1, 24, 24, 16))
    for number in (11, 12):
        x = net("ADD", x, net.depthwise(x, name=NAME.format(number)))
    path = tmp_path_factory.mktemp("tables") / "model.tflite"
    path.write_bytes(quantized(net.build(x), normal(4, 24, 24, 16)))
    return str(path)


@pytest.mark.parametrize("columns", [80, 120])
def test_inspect_fits_a_terminal(model, columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run(["inspect", model]) == 0
    text = click.unstyle(capsys.readouterr().out)
    assert max(map(len, text.splitlines())) <= columns
    assert "activation_11" in text and "activation_12" in text and "DEPTHWISE_CONV_2D" in text


def test_a_pipe_gets_whole_names(model, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    assert run(["inspect", model]) == 0
    assert NAME.format(11) in capsys.readouterr().out


@given(st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=3), st.sampled_from([None, 0, 2]), st.integers(20, 120))
def test_any_table_fits_and_only_names_lose_letters(rows, name, room):
    head, body = table_lines(("One", "Two words", "Three"), rows, [1], name, room)
    assert max(map(cell_len, [*head, *body])) <= room
    if name is None:
        assert sorted("".join(body).replace(" ", "")) == sorted("".join(map("".join, rows)).replace(" ", ""))
