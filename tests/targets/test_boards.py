"""What microcontrollers and Ethos-U NPUs need beyond safe kernels."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import quantkit
from quantkit import QuantkitError, Recipe
from quantkit.cli.main import run
from quantkit.formats.c_arena import estimate_arena
from tests.builder import Net, float_ops, kinds, load, normal, tracking
from tests.networks import cnn, embedding, quantize
from tests.runtimes import python_for

BOARD = """\
[System_Config.Mine]
core_clock=400e6
axi0_port=Sram
axi1_port=Dram
Sram_clock_scale=1.0
Dram_clock_scale=0.5

[Memory_Mode.Shared]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


def unread():
    raise AssertionError("The samples were read.")


def dead_channel():
    """A channel with tiny weights and an ordinary bias, which at its natural scale needs far more than 32 bits."""
    net = Net()
    weights = net.normal(4, 1, 1, 4)
    weights[0] *= 1e-9
    return net.build(net.conv(net.input((1, 4, 4, 4)), weights=weights, bias=np.ones(4, np.float32))), normal(
        8, 4, 4, 4
    )


def gathering():
    net = Net()
    rows = net("GATHER", net.input((16, 8)), [3, 1, 9], shape=(3, 8))
    return net.build(net.dense(rows, 4)), normal(8, 16, 8)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("target", ["litert", "tflite-runtime", "micro"])
def test_int16_biases_fit_int32(target, effort):
    result = quantize(dead_channel, target=target, scheme="int16", effort=effort)
    (convolution,) = (op for op in load(result.to_bytes()).ops() if op.kind == "CONV_2D")
    assert 2**28 < np.abs(convolution.input(2).values).max() < 2**31
    assert result.comparison.sqnr_db > 40


def test_weights_that_came_quantized_change_only_where_a_bias_needs_room():
    model, samples = dead_channel()
    dynamic = quantkit.quantize(model, scheme="dynamic").to_bytes()
    result = quantize((dynamic, samples), scheme="int16").to_bytes()
    before, after = (next(op for op in load(file).ops() if op.kind == "CONV_2D") for file in (dynamic, result))
    assert after.output.dtype == "int16" and np.abs(after.input(2).values).max() < 2**31
    assert np.array_equal(before.input(1).values[1:], after.input(1).values[1:])
    assert tracking(model, result, samples) > 40


def test_vela_takes_the_layer_with_the_large_bias():
    python_for("vela")
    deployment = quantize(dead_channel, target="ethos-u", scheme="int16").deployment
    assert (deployment.accelerator, deployment.unaccelerated, deployment.partitions) == ("ethos-u55-128", (), 1)


def test_forms_that_need_a_recent_micro_are_named():
    def age_warnings(network, **options):
        return [warning for warning in quantize(network, target="micro", **options).warnings if "older copy" in warning]

    (warning,) = age_warnings(cnn)
    assert "head/hidden, head/logits" in warning and "2024-09-27" in warning and "`per_tensor=True`" in warning
    assert age_warnings(cnn, per_tensor=True) == []
    net = Net()
    (warning,) = age_warnings((net.build(net("REVERSE_V2", net.input((1, 4)), [1])), normal(8, 4)))
    assert "REVERSE_V2" in warning


@pytest.mark.parametrize(("options", "least_db"), [({}, 40), ({"effort": "balanced"}, 40), ({"per_tensor": True}, 20)])
def test_weight_only_depthwise_layer_runs_on_micro(options, least_db):
    python_for("micro")
    net = Net()
    gains = np.logspace(-1.5, 0, 8, dtype=np.float32)
    uneven = net.depthwise(net.input((1, 6, 6, 8)), weights=net.normal(1, 3, 3, 8) * gains, bias=0 * gains)
    model = net.build(net("MUL", uneven, 1 / gains))
    result = quantize((model, normal(24, 6, 6, 8)), target="micro", scheme="weight-only", **options)
    assert result.comparison.runtime == "micro" and result.comparison.sqnr_db > least_db
    assert load(result.to_bytes()).subgraphs[0].ops[0].input(0).dtype == "int8"


@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_vela_compiles_for_the_chosen_board(tmp_path, monkeypatch, capsys):
    python_for("vela")
    monkeypatch.chdir(tmp_path)
    model, samples = gathering()
    (tmp_path / "model.tflite").write_bytes(model)
    np.save("samples.npy", samples)
    (tmp_path / "board.cfg").write_text(BOARD, "utf-8-sig", newline="\r\n")
    command = (
        "quantize model.tflite --data samples.npy -o out.tflite --effort fast --target ethos-u --save-recipe r.toml"
    )
    assert run([*command.split(), "--vela-accelerator", "ethos-u85-256", "--vela-config", "board.cfg"]) == 0
    # Of the Ethos-U NPUs, only the U85 takes GATHER.
    assert "ethos-u85-256 leaves no op on the CPU, and runs 1 partition." in capsys.readouterr().out
    assert Recipe.load("r.toml").vela_accelerator == "ethos-u85-256"
    assert quantize(gathering, recipe="r.toml", target="micro").recipe.vela_accelerator is None


def test_vela_reads_the_configuration(tmp_path):
    python_for("vela")
    (tmp_path / "board.ini").write_text(BOARD.replace("Dram", "Paper"))
    with pytest.raises(QuantkitError, match=r"Vela cannot compile.*--vela options"):
        quantize(dead_channel, target="ethos-u", vela_config=tmp_path / "board.ini")


@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        ({"vela_accelerator": "u55"}, BOARD, "must be one of ethos-u55-32"),
        ({"vela_accelerator": "ethos-u55-64", "target": "micro"}, BOARD, 'Add `target="ethos-u"`'),
        ({"vela_memory_mode": "Shared"}, BOARD, "Add `vela_config=...`"),
        ({"vela_config": "absent.ini"}, BOARD, "Cannot read.*absent.ini"),
        ({"vela_config": "board.ini"}, "core_clock=1", "not a valid .ini"),
        ({"vela_config": "board.ini"}, "[Other]", "has no .System_Config.NAME"),
        ({"vela_config": "board.ini", "vela_memory_mode": "Own"}, BOARD, "`vela_memory_mode=...` one of Shared"),
        ({"vela_config": "board.ini"}, f"{BOARD}[System_Config.Yours]", "`vela_system_config=...` one of Mine, Yours"),
    ],
)
def test_wrong_vela_option_fails_before_any_work(tmp_path, monkeypatch, options, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "board.ini").write_text(text)
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(cnn()[0], unread, **{"target": "ethos-u", **options})


def test_hand_written_header_stops_the_command_before_any_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.h").write_text("// Mine")
    assert run(["quantize", "absent.tflite", "-o", "out.tflite", "--c-array", "model.cc"]) == 2
    assert "model.h, which quantkit did not write" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["model.h"]


def test_reported_arena_has_room_for_loading():
    """A wide layer needs more while it is prepared than while it runs."""
    python_for("micro")
    from tflite_micro import runtime

    net = Net()
    result = quantize((net.build(net.dense(net.input((1, 4)), 2000)), normal(8, 4)), target="micro")
    runtime.Interpreter.from_bytes(result.to_bytes(), arena_size=result.deployment.arena_bytes + 16)
    assert result.deployment.arena_bytes <= estimate_arena(load(result.to_bytes()))


def test_model_that_reads_ids_is_timed_on_its_own_inputs():
    python_for("micro")
    assert quantize(embedding, target="micro").comparison.sqnr_db > 30


def test_custom_op_that_micro_lacks_is_named_and_litert_stands_in():
    net = Net()
    spectrum = net("CUSTOM", net.input((64, 1)), shape=(1, 7, 9))
    net.ops[-1].custom_code = "AudioSpectrogram"
    net.ops[-1].custom_options = bytes(flexbuffers.Dumps({"window_size": 16, "stride": 8, "magnitude_squared": False}))
    result = quantize((net.build(net.dense(spectrum, 4)), normal(8, 64, 1)), target="micro")
    assert result.deployment.verified_on == "litert" and "AudioSpectrogram" in result.deployment.ops_to_register
    assert "NOT ON micro" in result.warnings[0] and "AudioSpectrogram" in result.warnings[0]
    assert result.comparison.sqnr_db > 30


def between_layers(middle, width=8):
    net = Net()
    return net.build(net.dense(middle(net, net.dense(net.input((1, 8)), width)), 4)), normal(96, 8)


ONLY_ON_THE_NPU = {
    "EXP": lambda net, x: net("EXP", net("TANH", x)),
    "LOG": lambda net, x: net("LOG", net("ADD", net("LOGISTIC", x), 1.0)),
    "GELU": lambda net, x: net("GELU", x),
    "TILE": lambda net, x: net("TILE", x, [1, 2], shape=(1, 16)),
}


@pytest.mark.parametrize("kind", ONLY_ON_THE_NPU)
def test_an_op_that_micro_lacks_goes_to_the_npu_whole(kind):
    python_for("vela")
    model, samples = between_layers(ONLY_ON_THE_NPU[kind])
    result = quantkit.quantize(model, samples, target="ethos-u", jobs=1)
    # A MAXIMUM keeps the input of a LOG off zero.
    assert [found for found in kinds(result.to_bytes()) if found != "MAXIMUM"] == kinds(model)
    assert not float_ops(result.to_bytes())
    assert (result.deployment.unaccelerated, result.deployment.ops_to_register) == ((), ("ethos-u",))
    assert result.deployment.verified_on == "litert" and f"only the NPU has its {kind}" in result.warnings[0]
    assert tracking(model, result.to_bytes(), samples) > 28


def test_what_an_npu_takes_depends_on_which_it_is():
    python_for("vela")
    network = between_layers(lambda net, x: net("SELECT", np.arange(8)[None] % 2 == 0, x, net.dense(x, 8)))
    assert quantize(network, target="ethos-u", vela_accelerator="ethos-u85-256").deployment.unaccelerated == ()
    with pytest.raises(QuantkitError, match=r"SELECT .*no such op"):
        quantize(network, target="ethos-u")


def test_an_op_that_vela_declines_stays_in_a_form_that_micro_runs():
    python_for("vela")
    net = Net()
    x = net.input((1, -1, 4))  # Vela takes no dynamic axis but the first.
    model = net.build(net("EXP", x), net("TANH", x))
    result = quantize((model, normal(8, 1, 4)), target="ethos-u")
    (exponential,) = (op for op in result.ops if op.type == "EXP")
    assert exponential.precision == "float" and "Vela does not take it" in exponential.reason
    assert result.deployment.verified_on == "micro"


@pytest.mark.parametrize("dtype", ["int32", "bool"])
@pytest.mark.usefixtures("every_sample_sets_ranges")
def test_a_cast_to_float_compiles_for_the_u85(dtype):
    python_for("vela")
    net = Net()
    model = net.build(net.dense(net("CAST", net.input((1, 8), dtype=dtype), shape=(1, 8)), 4))
    result = quantize((model, (normal(8, 8) > 0).astype(dtype)), target="ethos-u", vela_accelerator="ethos-u85-256")
    assert result.deployment.partitions and result.comparison.sqnr_db > 30
