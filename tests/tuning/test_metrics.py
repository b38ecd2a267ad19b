"""The search, steered by a metric."""

import json
import zlib

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from tests.builder import run
from tests.diagnosis import planted

FAULTY = planted.chain(planted.shared_scale, at=1, depth=3)
DATA = planted.samples(96)


def test_a_named_metric_is_met_and_its_interval_is_reported(tmp_path, capsys):
    (tmp_path / "float.tflite").write_bytes(FAULTY)
    np.save(tmp_path / "x.npy", DATA)
    flags = [f"--data={tmp_path}/x.npy", "--metric=mae", "--max-drop=0.05", "--effort=fast", "--json"]
    assert command(["tune", f"{tmp_path}/float.tflite", "-o", f"{tmp_path}/out.tflite", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    metric = result["checks"][0]["metric"]
    fresh = planted.samples(seed=3)
    error = np.abs(run(FAULTY, fresh)[0] - run((tmp_path / "out.tflite").read_bytes(), fresh)[0]).mean()
    assert result["raised"] and error < 0.05
    assert metric["low"] < metric["change"] == pytest.approx(error, rel=0.2)
    assert f"95% interval of {metric['low']:+.3g} to {metric['high']:+.3g}" in result["summary"]


def test_a_drop_is_judged_against_labels_when_only_the_validation_has_them():
    """Noisy labels hide an error that would be far over the limit against the float model's own answers."""
    fresh = planted.samples(400, seed=3)
    (exact,) = run(FAULTY, fresh)
    (plain,) = run(quantkit.quantize(FAULTY, DATA, effort="fast").to_bytes(), fresh)
    error = float(np.abs(exact - plain).mean())
    noise = np.random.default_rng(0).normal(size=exact.shape).astype(np.float32)

    def tuned(label_noise):
        validation = quantkit.Samples(fresh, labels=exact + label_noise * error * noise)
        budgets = {"metric": "mae", "max_drop": error / 3, "min_sqnr": -20}  # So low an SQNR accepts the damage.
        return quantkit.tune(FAULTY, DATA, validation=validation, effort="fast", **budgets)

    hidden = tuned(10)
    assert hidden.met and not hidden.raised
    shown = tuned(0)
    assert shown.met and shown.raised


def luck(outputs, _labels):
    """Any change of a sample's outputs draws its score anew, and no model is better than another."""
    return np.mean([zlib.crc32(next(iter(named.values())).tobytes()) % 100 for named in outputs])


@pytest.mark.slow
def test_noise_is_seldom_chased():
    results = [
        quantkit.tune(planted.chain(depth=2), planted.samples(96, seed=seed), metric=luck, max_drop=4, effort="fast")
        for seed in range(12)
    ]
    assert all(result.checks[0].margin > 4 for result in results)
    assert sum(bool(result.raised) for result in results) <= 3


def test_a_metric_needs_a_limit_and_must_suit_the_model():
    with pytest.raises(quantkit.QuantkitError, match="`max_drop="):
        quantkit.tune(FAULTY, DATA, metric="mae", min_sqnr=20)
    with pytest.raises(quantkit.QuantkitError, match="makes no sense"):
        quantkit.tune(FAULTY, DATA, metric="map", max_drop=1, effort="fast")
