"""Encoder-decoders, from their samples to their texts."""

import json

import numpy as np
import pytest

import quantkit
from quantkit import Calls, QuantkitError, Samples
from quantkit.cli.main import run as command
from quantkit.formats.exporter import model_bytes
from tests.builder import float_ops, load
from tests.language import bundles
from tests.language.recognizers import CONTEXT, Copier, recordings, sentences, transcribe, vocabulary

pytest.importorskip("jiwer")
MODEL = Copier().build()
TEXTS, UNSEEN = sentences(16), sentences(6, seed=2)
FRAMES, UNSEEN_FRAMES = recordings(TEXTS), recordings(UNSEEN, seed=2)
FOUR_BITS = {"scheme": "dynamic", "weight_bits": 4, "block_size": 32}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return {"tokenizer": vocabulary(tmp_path_factory.mktemp("tokenizer")), "jobs": 1}


def test_the_float_model_copies():
    assert transcribe(MODEL, FRAMES) == TEXTS


@pytest.mark.parametrize(
    "form",
    [
        Copier(),
        Copier(cached=False, named=False),
        Copier(cached=False, text=True),
        pytest.param(Copier(named=False), marks=pytest.mark.slow),
        pytest.param(Copier(text=True, prefill=4), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_form_is_rotated_and_fitted_to_what_the_float_model_writes(run, form):
    data, unseen = (TEXTS, UNSEEN) if form.text else (FRAMES, UNSEEN_FRAMES)
    model = form.build()
    result = quantkit.quantize(model, data, **FOUR_BITS, **run)
    (step,) = result.steps
    assert step.kept and not step.skipped and not result.damaged
    assert {latency.signature for latency in result.comparison.latencies} >= {"encode", "decode"}

    labelled = Samples(unseen, labels=UNSEEN)
    fitted = quantkit.compare(model, result, labelled, **run)
    nearest = quantkit.compare(model, quantkit.quantize(model, **FOUR_BITS), labelled, **run)
    (wer,) = fitted.metrics
    assert (wer.name, wer.float_value, wer.quantized_value) == ("wer", 0, 0)
    assert fitted.kl < nearest.kl / 1.5
    assert fitted.tokens == sum(len(text) + 1 for text in UNSEEN)


def test_the_default_has_an_int8_encoder_and_a_dynamic_decoder(run):
    result = quantkit.quantize(MODEL, FRAMES, **run)
    layers = [(op.at[0], op.precision) for op in result.ops if op.type == "FULLY_CONNECTED"]
    assert set(layers) == {("0", "int8"), ("1", "dynamic")}
    assert transcribe(result.to_bytes(), UNSEEN_FRAMES) == UNSEEN


def test_mixed_has_no_float_op_and_stores_the_table_once(run):
    content = quantkit.quantize(MODEL, FRAMES, scheme="mixed", **run).to_bytes()
    assert not float_ops(content)
    assert transcribe(content, UNSEEN_FRAMES) == UNSEEN
    tables = [t for graph in load(content).subgraphs for t in graph.tensors() if t.shape == Copier().table.shape]
    assert len(tables) == 2 and len({table.values.ctypes.data for table in tables}) == 1


@pytest.mark.slow
def test_a_prefill_is_calibrated_too(run):
    result = quantkit.quantize(Copier(prefill=4).build(), FRAMES, scheme="mixed", **run)
    assert not float_ops(result.to_bytes()) and not result.damaged


def test_integer_ports_pass_from_call_to_call_as_they_are(run):
    result = quantkit.quantize(MODEL, FRAMES, io="int8", effort="fast", **run)
    for name in ("heard", "kv_k", "kv_v"):
        (given,), (taken,) = ([port for port in side if port.name == name] for side in (result.outputs, result.inputs))
        assert (given.dtype, given.scale, given.zero_point) == ("int8", taken.scale, taken.zero_point)
    assert transcribe(result.to_bytes(), UNSEEN_FRAMES) == UNSEEN


def test_the_halves_of_a_bundle_are_fitted_together(run):
    encoder, decoder = Copier().halves()
    members = {"encoder.tflite": encoder, "decoder.tflite": decoder, "TOKENIZER_MODEL": run["tokenizer"].read_bytes()}
    bundle = bundles.task(members)
    result = quantkit.quantize(bundle, FRAMES, jobs=1, **FOUR_BITS)
    assert result.steps[0].kept and set(result.members) == {"encoder.tflite", "decoder.tflite"}

    written = bundles.task_members(result.to_bytes())
    first, second = (load(written[name]) for name in ("encoder.tflite", "decoder.tflite"))
    first.subgraphs += second.subgraphs
    first.signatures += second.signatures
    assert transcribe(model_bytes(first), UNSEEN_FRAMES) == UNSEEN
    (wer,) = quantkit.compare(bundle, result, Samples(UNSEEN_FRAMES, labels=UNSEEN), jobs=1).metrics
    assert (wer.float_value, wer.quantized_value) == (0, 0)


def test_what_the_other_model_writes_is_what_its_own_loop_gives(run):
    other = Copier(stuck_at=5, looks_at=0).build()
    comparison = quantkit.compare(MODEL, other, UNSEEN_FRAMES, metric=["wer", "cer"], **run)
    pairs = {(one.float_text, one.quantized_text) for one in comparison.changed_transcripts}
    assert pairs == {pair for pair in zip(UNSEEN, transcribe(other, UNSEEN_FRAMES), strict=True) if len(set(pair)) > 1}
    assert comparison.metrics[1].quantized_value == pytest.approx(100 * len(pairs) / sum(map(len, UNSEEN)))


@pytest.mark.parametrize(("position", "cached"), [(0, True), (2, True), (1, False)])
def test_a_decoder_that_is_damaged_at_one_early_position_exits_1(tmp_path, capsys, run, position, cached):
    np.save(tmp_path / "test.npy", UNSEEN_FRAMES)
    (tmp_path / "float.tflite").write_bytes(Copier(cached).build())
    (tmp_path / "damaged.tflite").write_bytes(Copier(cached, stuck_at=position, looks_at=7).build())

    def compared(name):
        paths = [tmp_path / "float.tflite", tmp_path / name, "--data", tmp_path / "test.npy"]
        code = command(["compare", *map(str, paths), "--tokenizer", str(run["tokenizer"]), "--jobs", "1", "--json"])
        return code, json.loads(capsys.readouterr().out)

    code, result = compared("damaged.tflite")
    assert (code, result["verdict"], result["worst_step"]) == (1, "damaged", position)
    assert f"at position {position}" in result["missed"][0]
    assert compared("float.tflite")[0] == 0


def test_a_text_that_stops_early_is_damage_under_any_budget(run):
    comparison = quantkit.compare(MODEL, Copier(stuck_at=4).build(), UNSEEN_FRAMES, max_kl=100, **run)
    assert (comparison.stopped_early, comparison.repeating) == (len(UNSEEN), 0)
    assert "stops early" in comparison.missed[0]


def test_the_report_shows_changed_words_only_when_asked(tmp_path, run):
    labelled = Samples(UNSEEN_FRAMES, labels=[f"{text} <script>" for text in UNSEEN])
    for shows in (False, True):
        report = tmp_path / "report.html"
        quantkit.compare(MODEL, Copier(stuck_at=4).build(), labelled, report=report, report_samples=shows, **run)
        page = report.read_text()
        assert (UNSEEN[0].split()[-1] in page, "<del>" in page, "&lt;script&gt;" in page) == (shows,) * 3
        assert "<script>" not in page


def test_a_prompt_of_words_follows_the_usual_one(run):
    labelled = Samples(UNSEEN_FRAMES, labels=[text[2:] for text in UNSEEN])
    comparison = quantkit.compare(MODEL, MODEL, labelled, prompt="ab", **run)
    assert comparison.metrics[0].float_value == 0 and "token(s) 0, 3, 4." in comparison.notes[0]


def test_a_float_model_that_writes_nothing_proves_nothing(run):
    silent = Copier(stuck_at=0).build()
    comparison = quantkit.compare(silent, silent, UNSEEN_FRAMES, max_kl=1, **run)
    assert "no-grounds" in comparison.warning_kinds and comparison.missed


def renamed(content, **names):
    model = load(content)
    inputs = model.signatures[1].inputs
    model.signatures[1].inputs = {names.get(name, name): position for name, position in inputs.items()}
    return model_bytes(model)


def test_feedback_corrects_the_order_in_which_ports_of_one_shape_are_paired(run):
    model = renamed(MODEL, kv_k="past_2", kv_v="past_1")
    labelled = Samples(UNSEEN_FRAMES, labels=UNSEEN)
    stated = quantkit.compare(model, model, labelled, feedback={"kv_k": "past_2", "decode/kv_v": "past_1"}, **run)
    assert stated.metrics[0].float_value == 0 and "keeps 2 cache(s)" in stated.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "needs its tokenizer"),
        ({"language": "en"}, "the tokenizer is not Whisper's"),
        ({"prompt": "0,99"}, "The token 99 is beyond"),
        ({"prompt": ",".join("0" * CONTEXT)}, "reads only 20"),
        ({"metric": "mae"}, "judged by its tokens"),
        ({"min_sqnr": 20}, "judged by its tokens"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(tmp_path, run, options, message):
    np.save(tmp_path / "test.npy", UNSEEN_FRAMES)
    with pytest.raises(QuantkitError, match=message):
        quantkit.compare(MODEL, MODEL, tmp_path / "test.npy", **run | options)


def test_samples_that_spell_out_the_decoders_calls_are_used_as_they_are(run):
    model = Copier(cached=False).build()
    step = {"tokens": np.zeros((1, CONTEXT), np.int32), "mask": np.zeros((1, CONTEXT, CONTEXT), np.float32)}
    data = [Calls([("encode", frames), ("decode", step)]) for frames in FRAMES[:4]]
    comparison = quantkit.compare(model, model, data, **run)
    assert comparison.kl is None and [output.name for output in comparison.outputs] == ["encode/heard", "decode/logits"]


@pytest.mark.slow
def test_tune_meets_a_budget_on_the_word_error_rate(run):
    texts = sentences(60)
    labelled = Samples(recordings(texts), labels=texts)
    tuned = quantkit.tune(
        MODEL, labelled, scheme="dynamic", weight_bits=2, metric="wer", max_drop=1, max_kl=5e-4, **run
    )
    assert tuned.met and tuned.raised
    assert {check.metric.float_value for check in tuned.checks if check.metric} == {0}
    assert transcribe(tuned.to_bytes(), UNSEEN_FRAMES) == UNSEEN


@pytest.mark.slow
def test_statistics_and_a_diagnosis_go_through_both_halves(run):
    statistics = quantkit.calibrate(MODEL, FRAMES, **run)
    content = quantkit.quantize(MODEL, stats=statistics, scheme="mixed", jobs=1).to_bytes()
    assert transcribe(content, UNSEEN_FRAMES) == UNSEEN

    rotated = quantkit.quantize(MODEL, FRAMES, **FOUR_BITS, **run)
    comparison = quantkit.compare(MODEL, rotated, UNSEEN_FRAMES, layers=True, **run)
    assert {layer.at[:1] for layer in comparison.diagnosis.layers} >= {"0", "1"}
    assert not comparison.warnings and np.median([layer.sqnr_db for layer in comparison.diagnosis.layers]) > 20
