"""sweep, from its samples to its rows."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Samples
from quantkit.calibration.calibrator import Calibrator
from quantkit.errors import RuntimeFailure
from quantkit.pipeline import sweep as stages
from quantkit.runtime.runner import Runner
from quantkit.sweeping import forms
from tests import networks
from tests.builder import Net, normal, run, worst_sqnr
from tests.language import bundles
from tests.language.decoders import Tiny, own_text
from tests.language.recognizers import Copier, recordings, sentences, vocabulary
from tests.runtimes import python_for

FAST = {"effort": "fast", "jobs": 1}
TWO = {"scheme": ["int8", "dynamic"], "weight_bits": 8, **FAST}


def classifier():
    net = Net()
    return net.build(net("SOFTMAX", net.dense(net.dense(net.input([1, 64]), 64), 5), beta=1.0))


def gated():
    """For int8 its HARD_SWISH is rewritten, so int16 has another float graph."""
    net = Net()
    return net.build(net.conv(net("HARD_SWISH", net.conv(net.input([1, 4, 4, 3]), 8)), 4))


def arguments(row):
    words = row.flags.split()
    pairs = zip(words[::2], words[1::2], strict=True)
    return {name[2:].replace("-", "_"): int(text) if text.isdigit() else text for name, text in pairs}


def reasons(result):
    return {row.name: row.reason for row in result.missing}


def assert_as_quantize_makes_them(result, model, data, **options):
    for row in result.rows[1:]:
        assert quantkit.quantize(model, data, **arguments(row), **options).to_bytes() == row.model.to_bytes(), row.name


def test_every_form_is_a_row_or_has_a_reason():
    model, data = classifier(), normal(40, 64)
    result = quantkit.sweep(model, data, **FAST)
    names = [row.name for row in (*result.rows, *result.missing)]
    assert names[0] == "float" and len(set(names)) == len(names)
    assert {"int8-w4", "int16", "mixed-w2", "dynamic-w4-b32", "weight-only", "float16"} <= set(names)
    assert all(row.reason and not row.failed for row in result.missing)
    assert "left no op in float" in reasons(result)["mixed"]
    sizes = [result.row(name).size_bytes for name in ("float", "float16", "int8", "int8-w4")]
    assert sizes == sorted(sizes, reverse=True) and sizes[2] == len(result.row("int8").model.to_bytes())
    # Weights that are expanded at load save no RAM.
    assert result.row("float16").ram_bytes >= result.row("float").ram_bytes > 2 * result.row("int8").ram_bytes
    assert all(0 < row.latency_low_ms <= row.latency_ms <= row.latency_high_ms for row in result.rows)
    assert (result.row("dynamic").int8_work, result.row("weight-only").int8_work) == (100, 0)
    assert worst_sqnr(model, result.row("int8").model.to_bytes(), normal(16, 64, seed=2)) > 25
    assert result.best is result.row(result.recommended).model and not result.best.damaged
    with pytest.raises(QuantkitError, match="has no row int4"):
        result.row("int4")


@pytest.mark.slow
def test_each_row_is_the_file_that_quantize_makes():
    data = normal(100, 4, 4, 3)
    result = quantkit.sweep(gated(), iter(data), scheme=["int8", "int16"], weight_bits=[8, 4], jobs=1)
    assert len(result.rows) == 5
    assert_as_quantize_makes_them(result, gated(), data, jobs=1)


def test_the_samples_that_calibration_leaves_all_give_the_figures():
    model, data = classifier(), normal(300, 64)
    result = quantkit.sweep(model, data, samples=90, **TWO)
    assert (result.checked_on, result.checked_samples) == ("held-out", 300 - 90 + 30)
    assert_as_quantize_makes_them(result, model, data, samples=90, **FAST)


def test_one_calibration_and_one_run_of_the_float_model_serve_all_rows(monkeypatch, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(classifier())
    passes, float_runs = [], []
    observe, predict = Calibrator.observe, Runner.predict

    def counted(runner, programs, samples):
        for sample, outputs in predict(runner, programs, samples):
            float_runs.extend(sample.name for program in programs if program.path == str(path))
            yield sample, outputs

    monkeypatch.setattr(Calibrator, "observe", lambda *given: passes.append(observe(*given)))
    monkeypatch.setattr(Runner, "predict", counted)
    counts = []
    for scheme in ("int8", ["int8", "int16", "dynamic"]):
        quantkit.sweep(path, normal(40, 64), validation=normal(50, 64, seed=2), **TWO | {"scheme": scheme})
        counts.append((len(passes), len(float_runs)))
        passes.clear()
        float_runs.clear()
    assert counts[0] == counts[1] and counts[0][0] == 1 and counts[0][1] >= 50


def test_the_score_is_that_on_the_validation_labels():
    model, unseen = classifier(), normal(200, 64, seed=2)
    labels = np.concatenate(run(model, unseen)).reshape(200, 5).argmax(1)
    validation = Samples(unseen, labels=labels)
    settings = {"scheme": "dynamic", "weight_bits": [8, 2], "validation": validation, **FAST}
    result = quantkit.sweep(model, normal(40, 64), max_drop=3, **settings)
    assert (result.checked_on, result.checked_samples, result.recommended) == ("validation", 200, "dynamic")
    assert result.row("float").score.quantized_value == 100
    for row in result.rows[1:]:
        answers = np.concatenate(run(row.model.to_bytes(), unseen)).reshape(200, 5).argmax(1)
        assert row.score.quantized_value == pytest.approx(100 * (answers == labels).mean())
        assert row.score.low <= row.score.change <= row.score.high
    assert result.row("dynamic-w2").budgets == "missed" and "max_drop=3" in result.row("dynamic-w2").missed[0]


def test_a_budget_on_few_samples_is_not_called_sure():
    result = quantkit.sweep(classifier(), normal(12, 64), min_sqnr=10, **TWO)
    assert result.row(result.recommended).budgets == "unsure" and "too few" in result.summary


def test_rows_are_fitted_to_the_size_as_quantize_fits_them():
    model, data = classifier(), normal(40, 64)
    limit = quantkit.quantize(model, data, **FAST).size_bytes - 1000
    result = quantkit.sweep(model, data, scheme=["int8", "float16"], weight_bits=8, max_size=limit, **FAST)
    int8 = result.row("int8")
    assert result.recommended == "int8" and int8.size_bytes <= limit and "narrow weights" in int8.notes[-1]
    assert result.row("float16").budgets == "missed"
    assert_as_quantize_makes_them(result, model, data, max_size=limit, **FAST)


def test_a_form_that_fails_leaves_the_others(monkeypatch):
    def failing(prepared, calibrated, finish=stages.finish):
        if prepared.task.recipe.scheme == "int8":
            raise RuntimeFailure("The kernel crashed.")
        return finish(prepared, calibrated)

    monkeypatch.setattr(stages, "finish", failing)
    result = quantkit.sweep(classifier(), normal(12, 64), **TWO)
    (failed,) = result.missing
    assert (failed.name, failed.reason, failed.failed) == ("int8", "The kernel crashed.", True)
    assert result.recommended == "dynamic" and any("int8 FAILED" in warning for warning in result.warnings)


def test_a_slow_form_of_a_large_model_is_made_only_by_name(monkeypatch):
    monkeypatch.setattr(forms, "_MAX_SLOW_WORK", 1)
    settings = {"weight_bits": 8, "integer_only": True, **FAST}
    result = quantkit.sweep(classifier(), normal(12, 64), **settings)
    assert "takes long" in reasons(result)["int16"] and "computes in float" in reasons(result)["dynamic"]
    assert quantkit.sweep(classifier(), normal(12, 64), scheme="int16", **settings).recommended == "int16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Give them with"),
        ({"data": normal(8, 3)}, "shape"),
        ({"scheme": "int4"}, "scheme must be one of"),
        ({"weight_bits": [8, 5]}, "weight_bits must be one of"),
        ({"scheme": "float16", "weight_bits": 4}, "has no integer weights"),
        ({"scheme": "dynamic", "io": "int8"}, "No form of the model could be made"),
        ({"max_drop": 1}, "have no labels"),
        ({"max_drop": -1}, "cannot be negative"),
        ({"max_kl": 1}, "is for a language model"),
        ({"metric": "iou"}, "^(?!No form).*iou"),
    ],
)
def test_bad_input_is_one_error(options, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.sweep(classifier(), **{"data": normal(8, 64), **FAST, **options})


@pytest.mark.slow
def test_micro_has_measured_arenas_and_is_not_ranked_by_this_computer():
    python_for("micro")
    result = quantkit.sweep(*networks.cnn(), target="micro", weight_bits=8, **FAST)
    assert (result.ram_by, result.speed_by, result.recommended) == ("arena", "estimate", "int8")
    int8 = result.row("int8")
    assert int8.ram_bytes == int8.model.deployment.arena_bytes < result.row("float").ram_bytes
    assert int8.estimated_time < result.row("int16").estimated_time < 1 < result.row("weight-only").estimated_time
    assert {"dynamic", "float16"} <= reasons(result).keys()


@pytest.mark.slow
def test_ethos_u_is_ranked_by_velas_cycles():
    python_for("vela")
    result = quantkit.sweep(*networks.cnn(), target="ethos-u", **FAST)
    assert result.speed_by == "cycles"
    assert result.row("int8").cycles == result.row("int8").model.deployment.vela.cycles > 0
    assert result.row("float").ram_bytes is None and "only in integers" in reasons(result)["float16"]


@pytest.mark.slow
def test_a_language_model_is_judged_by_its_next_token():
    model = Tiny(blocks=1).build()
    text, options = own_text(model, 60, 48), {"samples": 16, "jobs": 1}
    result = quantkit.sweep(model, text, scheme=["int8", "dynamic"], weight_bits=[8, 4], block_size=0, **options)
    assert "language model's decoder" in reasons(result)["int8"]
    assert result.row("dynamic").measure.value < result.row("dynamic-w4").measure.value
    assert_as_quantize_makes_them(result, model, text, **options)


@pytest.mark.slow
def test_an_encoder_decoder_is_swept(tmp_path):
    pytest.importorskip("jiwer")
    model, frames = Copier().build(), recordings(sentences(16))
    options = {"tokenizer": vocabulary(tmp_path), "jobs": 1}
    result = quantkit.sweep(model, frames, scheme=["int8", "dynamic"], weight_bits=8, max_kl=0.5, **options)
    assert len(result.rows) == 3 and result.recommended and "each signature" in result.notes[-1]
    assert_as_quantize_makes_them(result, model, frames, **options)


def test_the_rows_of_a_bundle_are_bundles(tmp_path):
    (path := tmp_path / "pair.task").write_bytes(bundles.task({"a.tflite": classifier(), "b.tflite": gated()}))
    with pytest.raises(QuantkitError, match="Choose one for the sweep"):
        quantkit.sweep(path, normal(12, 64), **TWO)
    result = quantkit.sweep(path, normal(12, 64), member="a.tflite", **TWO)
    assert result.row("int8").file == "pair.int8.task" and result.row("float").size_bytes == path.stat().st_size
    assert_as_quantize_makes_them(result, path, normal(12, 64), member="a.tflite", **FAST)
