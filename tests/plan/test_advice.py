"""Advice never goes in a circle, and never names a flag that was given."""

import ast
import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from quantkit.plan.advice import check_combination
from tests.builder import Net, normal
from tests.diagnosis import planted
from tests.evaluation.pairs import warned
from tests.language.decoders import Tiny, token_ids

CHOICES = {
    "scheme": ["int8", "int16", "mixed", "dynamic", "weight-only", "float16"],
    "target": ["litert", "micro", "edge-tpu", "gpu"],
    "io": [None, "int8"],
    "integer_only": [False, True],
    "weight_bits": [8, 4],
    "block_size": [None, 32],
    "input_range": [None, (0, 1)],
}


def advised(message):
    """Each way out that a message offers, as settings."""
    for remedy in re.findall(r" Try (.*)\.$", message)[0].split(", or ") if " Try " in message else []:
        settings = {}
        for leaves_out, name, value in re.findall(r"(leaving out )?`(\w+)=([^`]+)`", remedy):
            settings[name] = getattr(quantkit.Recipe(), name) if leaves_out else ast.literal_eval(value)
        yield settings


def test_advice_on_settings_that_conflict_ends_the_conflict():
    followed = 0
    for values in itertools.product(*CHOICES.values()):
        recipe = quantkit.Recipe(**dict(zip(CHOICES, values, strict=True)))
        try:
            check_combination(recipe)
        except quantkit.QuantkitError as error:
            for settings in advised(str(error)):
                assert all(getattr(recipe, name) != value for name, value in settings.items())
                check_combination(replace(recipe, **settings))
                followed += 1
    assert followed > 200


@pytest.mark.parametrize("scheme", ["dynamic", "int16"])
def test_a_decoder_on_an_int16_accelerator_is_sent_where_it_can_be_quantized(scheme, tmp_path):
    profile = tmp_path / "npu.toml"
    profile.write_text('name = "npu"\nprecisions = ["int16"]\nops = ["FULLY_CONNECTED"]\n')
    model, text = Tiny(blocks=1).build(), token_ids(8, 48)
    settings = {"scheme": scheme, "target": profile, "effort": "fast", "jobs": 1}
    tried = []
    while settings not in tried:
        tried.append(settings)
        try:
            quantkit.quantize(model, text, **settings)
            return
        except quantkit.QuantkitError as error:
            settings = settings | next(advised(str(error)))
    pytest.fail(f"The advice went round: {tried}")


def test_a_far_result_is_not_told_to_use_the_flags_that_it_has():
    model, data = planted.chain(planted.shared_scale, at=1, depth=3), planted.samples(96)
    made = quantkit.quantize(model, data, effort="fast")
    (plain,) = warned(quantkit.compare(model, made, data), "FAR FROM")
    (with_layers,) = warned(quantkit.compare(model, made, data, layers=True), "FAR FROM")
    assert "layers=True" in plain and "layers=True" not in with_layers
    tuned = quantkit.tune(model, data, max_size=10**6, weight_bits=4, effort="fast")
    assert warned(tuned, "FAR FROM") and not warned(tuned, "quantkit.tune")


def test_validation_is_not_asked_for_twice():
    model, data = planted.chain(depth=2), planted.samples(40)
    summary = quantkit.tune(model, data[:30], validation=data[30:], min_sqnr=5, effort="fast").summary
    assert "Give at least 20 samples." in summary


def test_the_share_of_int8_arithmetic_shows_when_it_is_none(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = Net()
    (tmp_path / "m.tflite").write_bytes(net.build(net("TANH", net.dense(net.input([1, 8]), 8))))
    np.save("x.npy", normal(16, 8))
    flags = ["--data", "x.npy", "--keep-float", "FULLY_CONNECTED", "--effort", "fast"]
    assert command(["quantize", "m.tflite", "-o", "q.tflite", *flags]) == 0
    assert "Arithmetic: 0% of the multiplications are int8." in capsys.readouterr().out
