"""Models that 8 bits ruin for reasons that no rule of the planner knows, and what the default does about them."""

import numpy as np
import pytest

import quantkit
from quantkit.cli.main import run as command
from quantkit.graph import codes
from quantkit.tuning import rescue
from tests.builder import Net, call, float_ops, interpreter, normal, run, sqnr, worst_sqnr


def body(net, x, outputs=6):
    return net.dense(net.dense(net.dense(x, 48, codes.RELU, name="body/1"), 48, codes.RELU, name="body/2"), outputs)


def spectral_front_end():
    """A DFT as two dense layers, the power, a filter bank and a fourth root, on a loud hum with quiet overtones."""
    net = Net()
    angles = 2 * np.pi * np.outer(np.arange(1, 25), np.arange(64)) / 64
    x = net.input([1, 64])
    real, imaginary = (net.dense(x, weights=f(angles).astype("f"), bias=np.zeros(24, "f")) for f in (np.cos, np.sin))
    power = net("ADD", net("MUL", real, real), net("MUL", imaginary, imaginary))
    bands = net.dense(power, weights=np.eye(12, dtype="f").repeat(2, 1), bias=np.zeros(12, "f"))
    # The hum's own band says nothing, so the model reads only the quiet ones.
    levels = net("SLICE", net("SQRT", net("SQRT", bands)), [0, 1], [1, 11], shape=(1, 11))
    model = net.build(body(net, net("MUL", net("SUB", levels, 1.0), 5.0)))

    def samples(count, seed):
        hum = np.sin(angles[1] + normal(count, 1, seed=seed)) * np.exp(0.5 * normal(count, 1, seed=seed + 50))
        return (hum + 0.1 * normal(count, 64, seed=seed + 100)).astype("f")

    return model, samples


def normalized_inside():
    """Columns of very different size, which the model centres and scales itself."""
    means, spreads = np.array([5000, -300, 7, 0.002], "f"), np.array([40, 3, 0.2, 0.0005], "f")
    net = Net()
    model = net.build(body(net, net("MUL", net("SUB", net.input([1, 4]), means), 1 / spreads)))
    return (
        model,
        lambda count, seed: means + spreads * np.random.default_rng(seed).uniform(-2, 2, (count, 4)).astype("f"),
    )


def variance_by_subtraction():
    """E[x^2] - E[x]^2 over a window, as a divisor. The two terms are far larger than their difference."""
    net = Net()
    x = net.input([1, 8, 8, 2])
    box = {"weights": np.full((1, 3, 3, 2), 1 / 9, "f"), "bias": np.zeros(2, "f")}
    mean = net.depthwise(x, **box)
    variance = net("SUB", net.depthwise(net("MUL", x, x), **box), net("MUL", mean, mean))
    gain = net("DIV", variance, net("ADD", variance, 0.002))
    model = net.build(net.conv(net.conv(net("SUB", gain, 0.6), 8, activation=codes.RELU), 4))

    def samples(count, seed):
        texture = 0.05 * normal(count, 8, 8, 2, seed=seed)
        return texture + np.random.default_rng(seed).uniform(1, 2, (count, 1, 1, 2)).astype("f")

    return model, samples


def many_classes():
    net = Net()
    hidden = net.dense(net.input([1, 12]), 16, codes.RELU, name="body/1")
    model = net.build(net("SOFTMAX", net.dense(hidden, 4000), beta=1.0))
    return model, lambda count, seed: normal(count, 12, seed=seed)


def nested_loops():
    """Each turn adds a small step to a large value, and 8 bits round most of that step away."""
    net = Net()

    def inner(loop, value):
        return [loop("ADD", value, loop("MUL", loop("TANH", loop.dense(value, 8)), 0.012))]

    x = net.input([1, 8])
    (end,) = net.loop(5, [x], lambda outer, value: outer.loop(5, [value], inner))
    return net.build(net("SUB", end, x)), lambda count, seed: normal(count, 8, seed=seed)


RUINED = [spectral_front_end, normalized_inside, variance_by_subtraction, many_classes, nested_loops]


def precisions(result, prefix=""):
    return {op.precision for op in result.ops if op.name.startswith(prefix)}


@pytest.mark.parametrize("make", RUINED)
@pytest.mark.slow
def test_a_ruined_model_comes_back_sound(make):
    model, samples = make()
    plain = quantkit.quantize(model, samples(192, 1), rescue=False)
    assert plain.rescue is None
    assert worst_sqnr(model, plain.to_bytes(), samples(256, 2)) < 17
    result = quantkit.quantize(model, samples(192, 1))
    assert worst_sqnr(model, result.to_bytes(), samples(256, 2)) > (22 if make is nested_loops else 20)
    assert result.rescue.before_db == plain.comparison.sqnr_db < result.rescue.after_db == result.comparison.sqnr_db
    assert not result.damaged
    assert not result.rescue.limit


@pytest.mark.parametrize("make", [spectral_front_end, normalized_inside])
def test_the_body_stays_int8(make):
    model, samples = make()
    assert precisions(quantkit.quantize(model, samples(96, 1)), "body/2") == {"int8"}


def packed_state():
    """One fed-back tensor holds a small hidden state beside a large running sum."""
    net = Net()
    x, state = net.input([1, 8], "x"), net.input([1, 16], "state")
    hidden, total = (net("SLICE", state, [0, start], [1, 8], shape=(1, 8)) for start in (0, 8))
    hidden = net("TANH", net("ADD", net.dense(x, 8), net.dense(hidden, 8)))
    total = net("ADD", total, net("MUL", net("ABS", x), 40.0))
    packed = net("CONCATENATION", hidden, total, shape=(1, 16), axis=1, name="next")
    return net.build(net.dense(hidden, 4, name="y"), packed)


def sequence_sqnr(model, quantized, sequences):
    def outputs(content):
        runtime, found = interpreter(content), []
        for sequence in sequences:
            state = np.zeros(16)
            for x in sequence:
                y, state = call(runtime, x, state)
                found.append(y)
        return np.array(found)

    return sqnr(outputs(model), outputs(quantized))


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_each_half_of_a_packed_state_keeps_its_precision(target):
    model, options = packed_state(), {"feedback": {"next": "state"}, "target": target}
    result = quantkit.quantize(model, {"x": normal(24, 6, 8)}, **options)
    assert result.rescue.before_db < 15
    assert sequence_sqnr(model, result.to_bytes(), normal(16, 6, 8, seed=2)) > 20
    if target == "micro":
        assert not float_ops(result.to_bytes()) and "int16" in precisions(result)
        assert result.rescue.widened_io and {port.dtype for port in result.inputs} == {"int16"}
        assert any("INT16" in warning for warning in result.warnings)


def test_an_output_far_from_zero_keeps_its_variation():
    net = Net()
    model = net.build(net("ADD", net("TANH", body(net, net.input([1, 6]), 1)), 730.0))
    result = quantkit.quantize(model, normal(96, 6))
    (expected,), (actual,) = (run(content, normal(64, 6, seed=2)) for content in (model, result.to_bytes()))
    assert sqnr(expected - expected.mean(), actual - expected.mean()) > 20
    assert precisions(result, "body") == {"int8"}


def test_a_sound_model_pays_nothing(monkeypatch):
    monkeypatch.setattr(rescue, "Search", None)
    net = Net()
    result = quantkit.quantize(net.build(body(net, net.input([1, 6]))), normal(64, 6))
    assert result.rescue is None and result.recipe.rescue and not result.recipe.rules


def test_the_summary_the_json_and_the_recipe_give_each_region(tmp_path, monkeypatch, capsys):
    model, samples = normalized_inside()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(model)
    np.save("x.npy", samples(96, 1))
    assert command(["quantize", "model.tflite", "--data", "x.npy", "-o", "out.tflite", "--save-recipe", "r.toml"]) == 0
    assert "Rescued from" in capsys.readouterr().out

    result = quantkit.quantize(model, "x.npy")
    (region,) = result.to_dict()["rescue"]["regions"]
    assert region["gain_db"] > 10 and region["added_time"] > 0
    assert region["added_bytes"] == pytest.approx(
        result.size_bytes - quantkit.quantize(model, "x.npy", rescue=False).size_bytes, abs=1000
    )
    recipe = quantkit.Recipe.load("r.toml")
    assert [rule.at for rule in recipe.rules] == region["at"]
    assert all(result.rescue.regions[0].effect in rule.note for rule in recipe.rules)
    again = quantkit.quantize(model, "x.npy", recipe="r.toml")
    assert again.rescue is None
    assert again.to_bytes() == result.to_bytes() == (tmp_path / "out.tflite").read_bytes()


@pytest.mark.parametrize(
    "options", [{"integer_only": True}, {"integer_only": True, "target": "micro"}, {"effort": "fast"}]
)
def test_int8_throughout_when_that_was_asked_for(options):
    model, samples = normalized_inside()
    result = quantkit.quantize(model, samples(96, 1), **options)
    assert result.rescue is None and precisions(result) == {"int8"}


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"io": "int8"}, "inputs and outputs"),
        ({"recipe": quantkit.Recipe(rules=(quantkit.Rule(op="SUB", precision="int8"),))}, "A rule or the scheme fixes"),
    ],
)
def test_what_the_user_fixed_stays_and_is_named_as_the_limit(options, limit):
    model, samples = normalized_inside()
    result = quantkit.quantize(model, samples(96, 1), **options)
    assert limit in result.rescue.limit
    assert any(result.rescue.limit in warning for warning in result.warnings)
    # Raising the other ops would gain nothing, so none is raised.
    assert result.rescue.regions == () and precisions(result) == {"int8"}


def test_weights_that_were_asked_to_be_narrow_stay_narrow():
    net = Net()
    layers = [quantkit.Rule(op="FULLY_CONNECTED", weight_bits=2)]
    model = net.build(body(net, net.input([1, 32])))
    for options, growth in (({"weight_bits": 2}, 1.125), ({"recipe": quantkit.Recipe(rules=layers)}, 1)):
        result = quantkit.quantize(model, normal(64, 32), **options)
        assert "rounding of weights" in result.rescue.limit
        plain = quantkit.quantize(model, normal(64, 32), rescue=False, **options)
        assert result.size_bytes <= growth * plain.size_bytes
