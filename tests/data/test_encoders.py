import json

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from tests.builder import Net, normal
from tests.language.decoders import tokenizer_json

pytest.importorskip("tokenizers")

TEXTS = ["ab", "c d", "a long one that is cut"]
IDS = np.int32([[1, 5, 6, 2, 3, 3], [1, 7, 31, 8, 2, 3], [1, 5, 31, 16, 19, 2]])


def encoder(ids_name, mask_name):
    """The mask comes first in the file, so only the names can tell the inputs apart."""
    net = Net()
    mask = net("CAST", net.input([1, 6], mask_name, "int32"), shape=(1, 6))
    rows = net("GATHER", normal(40, 8), net.input([1, 6], ids_name, "int32"), shape=(1, 6, 8))
    seen = net("MUL", rows, net("RESHAPE", mask, [1, 6, 1], shape=(1, 6, 1)))
    return net.build(net.dense(net("RESHAPE", seen, [1, 48], shape=(1, 48)), 3))


@pytest.fixture
def tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_json(framed=True))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize("names", [("input_ids", "attention_mask"), ("args_0", "args_1")])
def test_lines_of_text_give_the_same_model_as_their_padded_ids(tmp_path, tokenizer, names):
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(TEXTS))
    arrays = dict(zip(names, (IDS, np.int32(IDS != 3)), strict=True))
    from_text = quantkit.quantize(encoder(*names), tmp_path / "lines.txt", tokenizer=tokenizer, jobs=1)
    assert from_text.to_bytes() == quantkit.quantize(encoder(*names), arrays, jobs=1).to_bytes()


def test_json_lines_carry_labels(tmp_path, tokenizer):
    model = encoder("ids", "mask")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "ab", "label": label}) + "\n" for label in range(3)))
    comparison = quantkit.compare(model, model, tmp_path / "a.jsonl", tokenizer=tmp_path, jobs=1)
    assert comparison.float_top1 == pytest.approx(100 / 3)


def test_a_line_without_a_label_is_left_out_and_counted(tmp_path, tokenizer):
    model = encoder("ids", "mask")
    records = [{"label": None}, {"label": 0}, {"label": 1}, {"label": 2}, {}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "ab"} | record) + "\n" for record in records))
    comparison = quantkit.compare(model, model, tmp_path / "a.jsonl", tokenizer=tmp_path, jobs=1)
    assert comparison.float_top1 == pytest.approx(100 / 3)
    assert any(warning.startswith("2 sample(s) have no label") for warning in comparison.warnings)


def test_a_model_that_takes_no_tokens_says_so(tokenizer):
    net = Net()
    with pytest.raises(QuantkitError, match="Text cannot be fed"):
        quantkit.quantize(net.build(net.dense(net.input([1, 4, 4]), 2)), TEXTS, tokenizer=tokenizer, jobs=1)
