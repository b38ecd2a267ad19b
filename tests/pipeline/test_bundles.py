"""Every verb on bundles."""

from functools import partial

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.cli.main import run
from tests.builder import Net, float_ops, normal, tracking
from tests.language.bundles import litertlm, sections, task, task_members
from tests.language.decoders import Tiny, kl, logits, text, token_ids, tokenizer_json

QUICK = {"effort": "fast", "jobs": 1}


def dense(width, seed):
    net = Net(seed=seed)
    return net.build(net.dense(net.input([1, width]), 64))


MEMBERS = {"detector.tflite": dense(32, 0), "geometry.binarypb": b"kept", "marks.tflite": dense(48, 1)}
SAMPLES = {"detector.tflite": normal(40, 32), "marks.tflite": normal(40, 48)}


def test_each_model_of_a_task_gets_its_own_samples():
    result = quantkit.quantize(task(MEMBERS), SAMPLES, **QUICK)
    members = task_members(result.to_bytes())
    assert members["geometry.binarypb"] == b"kept"
    assert (result.size_bytes, result.float_bytes) == (len(result.to_bytes()), len(task(MEMBERS)))
    for name, samples in SAMPLES.items():
        assert members[name] == result.members[name].to_bytes()
        assert not float_ops(members[name]) and tracking(MEMBERS[name], members[name], samples) > 20

    comparison = quantkit.compare(task(MEMBERS), result, SAMPLES, min_sqnr=90, jobs=1)
    assert [text.partition(":")[0] for text in comparison.missed] == list(comparison.members) == list(SAMPLES)


def test_a_model_that_the_samples_do_not_fit_is_left_as_it_is_with_a_warning():
    result = quantkit.quantize(task(MEMBERS), SAMPLES["marks.tflite"], **QUICK)
    assert list(result.members) == ["marks.tflite"]
    assert task_members(result.to_bytes())["detector.tflite"] == MEMBERS["detector.tflite"]
    assert any(warning.startswith("detector.tflite was left as it is") for warning in result.warnings)
    with pytest.raises(QuantkitError, match=r"(?s)detector\.tflite.*marks\.tflite"):
        quantkit.quantize(task(MEMBERS), normal(8, 7), **QUICK)


def test_a_verb_for_one_model_asks_which():
    with pytest.raises(QuantkitError, match=r"detector\.tflite, marks\.tflite.*`member=...`"):
        quantkit.calibrate(task(MEMBERS), SAMPLES["marks.tflite"])
    with pytest.raises(QuantkitError, match="has no model mark"):
        quantkit.inspect(task(MEMBERS), member="mark")
    one = {"member": "marks.tflite", "jobs": 1}
    stats = quantkit.calibrate(task(MEMBERS), SAMPLES["marks.tflite"], **one)
    assert list(quantkit.quantize(task(MEMBERS), stats=stats).members) == ["marks.tflite"]
    tuned = quantkit.tune(task(MEMBERS), normal(80, 48), min_sqnr=15, effort="fast", **one)
    assert tuned.met and not float_ops(task_members(tuned.to_bytes())["marks.tflite"])


def test_the_commands_name_a_model_before_its_samples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "face.task").write_bytes(task(MEMBERS))
    np.save("a.npy", SAMPLES["detector.tflite"])
    np.save("b.npy", SAMPLES["marks.tflite"])
    data = ["--data", "detector.tflite=a.npy", "--data", "marks.tflite/x0=b.npy", "--jobs", "1"]
    for command in (["quantize", "face.task", "-o", "out.task", *data], ["compare", "face.task", "out.task", *data]):
        assert run(command) == 0
        assert capsys.readouterr().out.count(".tflite ==") == 2
    assert run(["inspect", "out.task"]) == 0
    assert capsys.readouterr().out.count(".tflite ==") == 2


def test_a_language_model_takes_text_with_the_tokenizer_in_its_bundle(tmp_path):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_str(tokenizer_json().decode())
    tiny = Tiny(tied=False)
    content = tiny.build()
    path = litertlm(tmp_path, content, AUX=dense(32, 0))
    (tmp_path / "text.txt").write_text(text(1200))
    result = quantkit.quantize(path, tmp_path / "text.txt", scheme="dynamic", member="prefill_decode", jobs=1)
    changed = [
        new[2] for old, new in zip(sections(path.read_bytes()), sections(result.to_bytes()), strict=True) if old != new
    ]
    assert len(changed) == 1 and kl(content, changed[0], token_ids(2, 24)) < 0.01

    report = tmp_path / "report.html"
    comparison = quantkit.compare(path, result, [text(600, 2)], member="prefill_decode", report=report, jobs=1)
    assert 0 < comparison.kl < 0.01
    first = comparison.continuations[0]
    tokens = tokenizer.encode(first.prompt).ids
    while len(tokens) < tiny.context:
        tokens.append(int(logits(content, tokens, prefill=False)[-1].argmax()))
    assert first.float_text and tokenizer.decode(tokens).endswith(first.float_text)
    # A near tie between two tokens can part one pair of answers at once.
    assert sum(one.float_text[:2] == one.quantized_text[:2] for one in comparison.continuations) >= 2
    for one in comparison.continuations:
        second, best = np.sort(logits(content, tokenizer.encode(one.prompt).ids, prefill=False)[-1])[-2:]
        assert one.float_text[:2] == one.quantized_text[:2] or best - second < 0.1
    assert first.prompt in report.read_text() and "KL divergence" in report.read_text()


@pytest.mark.parametrize("options", [{"io": "int8"}, {"io": "uint8"}, {"split_outputs": True}])
@pytest.mark.parametrize("verb", [quantkit.quantize, partial(quantkit.tune, min_sqnr=20)])
def test_ports_that_the_bundles_runtime_cannot_take_are_refused(verb, options):
    with pytest.raises(QuantkitError, match=r"takes only the inputs and outputs.*Leave out `(io|split_outputs)="):
        verb(task(MEMBERS), SAMPLES["marks.tflite"], member="marks.tflite", **options)


def test_a_target_that_prefers_integer_ports_leaves_a_bundles_float():
    result = quantkit.quantize(task(MEMBERS), SAMPLES, target="edge-tpu", **QUICK)
    assert {port.dtype for model in result.members.values() for port in (*model.inputs, *model.outputs)} == {"float32"}
