import json
import pickle

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run
from tests.builder import Net


def dense():
    net = Net()
    return net.build(net.dense(net.input([1, 16]), 4))


def test_a_warning_is_text_with_a_kind():
    with pytest.warns(quantkit.QuantkitWarning) as issued:
        result = quantkit.quantize(dense(), scheme="dynamic", split_outputs=True)
    assert result.warning_kinds == ("settings", "not-checked") == tuple(item.message.kind for item in issued)
    assert result.warnings[0].startswith("`split_outputs=True` changed nothing")
    assert pickle.loads(pickle.dumps(result)).warning_kinds == result.warning_kinds


def test_the_json_gives_each_warnings_kind(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(dense())
    np.save("x.npy", np.ones((20, 16), np.float32))
    assert run(["quantize", "model.tflite", "--data", "x.npy", "-o", "out.tflite", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    kinds = dict(zip(result["warning_kinds"], result["warnings"], strict=True))
    assert "constant" in kinds["samples"] and "prove NOTHING" in kinds["no-grounds"]
    assert result["comparison"]["warning_kinds"] == ["no-grounds"]
