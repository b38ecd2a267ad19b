"""Accelerators described in TOML, and how targets are found."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Recipe, targets
from quantkit.cli.main import run
from quantkit.graph import codes
from quantkit.ops.releases import highest_version
from quantkit.targets import catalog
from quantkit.targets.placement import place_ops
from quantkit.targets.profiles import parse_profile
from tests.builder import Net, kinds, load, normal, quantized, tracking
from tests.networks import by_name, cnn, layers, quantize

PROFILE = """\
name = "my-npu"
ops = ["CONV_2D", "FULLY_CONNECTED", "RESHAPE"]

[limits.FULLY_CONNECTED]
granularity = "tensor"
"""


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "npu.toml"
    path.write_text(PROFILE)
    return path


def scale_counts(result):
    return [len(layer.weights.quantization.scales) for layer in layers(result)]


def placed(content, **table):
    on_cpu, partitions = place_ops(load(content), parse_profile(table, "npu.toml"))
    return {op.name: op.reason for op in on_cpu}, partitions


def test_profile_steers_the_weights_and_predicts_the_fall_back(profile):
    result = quantize(cnn, target=profile)
    assert scale_counts(result) == [16, 16, 32, 1, 1]
    assert "my-npu does not take a scale per channel" in by_name(result, "reason")["head/logits"]
    assert {port.dtype for port in (*result.inputs, *result.outputs)} == {"int8"}
    deployment = result.deployment
    assert [op.name for op in deployment.unaccelerated] == ["block/depthwise"]
    assert (deployment.accelerator, deployment.partitions, deployment.verified_on) == ("my-npu", 2, "litert")
    assert "NOT RUN" in result.warnings[0] and result.comparison.sqnr_db > 27


def test_summary_and_json_show_the_fall_back(profile, capsys):
    (profile.parent / "model.tflite").write_bytes(cnn()[0])
    np.save("samples.npy", cnn()[1])
    command = "quantize model.tflite --data samples.npy -o out.tflite --effort fast --target npu.toml"
    assert run(command.split()) == 0
    summary = capsys.readouterr().out
    assert "my-npu leaves 1 op on the CPU, and runs 2 partitions." in summary and "block/depthwise" in summary
    assert run([*command.split(), "--json"]) == 0
    deployment = json.loads(capsys.readouterr().out)["deployment"]
    assert (deployment["partitions"], deployment["unaccelerated"][0]["type"]) == (2, "DEPTHWISE_CONV_2D")
    assert run(["inspect", "model.tflite", "--target", "npu.toml"]) == 0


def test_saved_recipe_reproduces_the_result_without_the_profile(profile):
    result = quantize(cnn, target="npu.toml")
    result.recipe.save("recipe.toml")
    profile.write_text('ops = ["CONV_2D"]')
    assert scale_counts(quantize(cnn, recipe="recipe.toml", target="npu.toml"))[-1] == 10
    profile.unlink()
    again = quantize(cnn, recipe="recipe.toml")
    assert (again.to_bytes(), again.deployment, again.recipe) == (result.to_bytes(), result.deployment, result.recipe)
    assert replace(again.recipe, target="litert").profile is None
    with pytest.raises(QuantkitError, match=r"Cannot read the target profile other\.toml"):
        replace(again.recipe, target="other.toml")


def test_scheme_that_the_accelerator_lacks_is_refused(profile):
    for scheme, limit in (("int16", "nothing in int16"), ("dynamic", "only in integers")):
        with pytest.raises(QuantkitError, match=f"my-npu computes {limit}. Try `scheme=.int8.`"):
            quantize(cnn, target=profile, scheme=scheme)


def test_float_accelerator_takes_float16_weights(profile):
    profile.write_text('precisions = ["float"]\nops = ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "RESHAPE"]')
    deployment = quantize(cnn, target=profile, scheme="float16").deployment
    assert (deployment.accelerator, deployment.unaccelerated, deployment.partitions) == ("npu", (), 1)


def test_independent_branches_share_a_partition():
    net = Net()
    start = net("ABS", net.input((1, 4)))
    branches = [net("ABS", net("TANH", net("ABS", start), name=f"slow{n}"), name=f"late{n}") for n in range(2)]
    content = quantized(net.build(*branches), normal(8, 4), io="int8")
    on_cpu, partitions = placed(content, ops=["ABS"])
    assert (list(on_cpu), partitions) == (["slow0", "slow1"], 2)
    on_cpu, partitions = placed(content, ops=["ABS"], max_partitions=1)
    assert (list(on_cpu), partitions) == (["slow0", "late0", "slow1", "late1"], 1)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"precisions": "int16"}, "works in int8"),
        ({"max_rank": 3}, "rank 4"),
        ({"max_inner_rank": 2}, "shape [1, 4, 4, 2]"),
        ({"max_elements": 31}, "32 elements"),
        ({"weight_bits": 4}, "8 bits"),
        ({"granularity": "tensor"}, "per channel"),
        ({"fused_activations": False}, "fused activation"),
        ({"dynamic_shapes": False}, "dynamic shape"),
    ],
)
def test_each_limit_sends_an_op_to_the_cpu(limits, reason):
    net = Net()
    output = net.conv(net.input((1, -1, 4, 2)), 2, activation=1, name="it")
    net.inputs[0].shape = output.shape = (1, 4, 4, 2)
    content = quantized(net.build(output), normal(4, 4, 4, 2), io="int8")
    table = {"ops": ["CONV_2D"], "dynamic_shapes": True, "max_rank": 4, "max_inner_rank": 3, "max_elements": 32}
    assert placed(content, **table) == ({}, 1)
    on_cpu, partitions = placed(content, **table, limits={"CONV_2D": limits})
    assert reason in on_cpu["it"] and partitions == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ops = [", "not valid TOML"),
        ("", "lists no op"),
        ('ops = "ADD"', "must be a list"),
        ('ops = ["conv2d"]', "conv2d is not a builtin op. The nearest are CONV_2D"),
        ('ops = ["ADD"]\nmax_ranks = 4', "max_ranks is not a setting. The nearest are max_rank"),
        ('ops = ["ADD"]\nmax_rank = "4"', "max_rank must be a whole number"),
        ('ops = ["ADD"]\nprecisions = []', "precisions must list one or more of int8"),
        ('ops = ["ADD"]\ndynamic_shapes = 1', "true or false"),
        ('ops = ["ADD"]\nruntime = "onnx"', "runtime must be one of"),
        ('ops = ["ADD"]\nversion = 2', "newer quantkit"),
        ('ops = ["ADD"]\n[limits.MUL]', "MUL. is for an op that is not in ops"),
        ('ops = ["ADD"]\n[limits.ADD]\nname = "x"', "name is not a setting of .limits.ADD"),
    ],
)
def test_faulty_profile_is_refused_by_name(profile, text, message):
    profile.write_text(text)
    with pytest.raises(QuantkitError, match=f"npu.toml.*{message}"):
        Recipe(target="npu.toml")


def test_profile_saved_on_windows_reads_the_same(profile):
    clean = Recipe(target=profile)
    profile.write_text(PROFILE, "utf-8-sig", newline="\r\n")
    assert Recipe(target=profile) == clean


def test_edge_tpu_cuts_once_and_says_that_its_compiler_was_not_run():
    net = Net()
    sizes = net("ABS", net.dense(net.input((1, 8)), 8), name="lacking")
    result = quantize((net.build(net.dense(sizes, 4, name="after")), normal(8, 8)), target="edge-tpu")
    assert [op.name for op in result.deployment.unaccelerated] == ["lacking", "after"]
    assert result.deployment.partitions == 1 and scale_counts(result) == [1, 1]
    assert any("compiler for edge-tpu was NOT RUN" in warning for warning in result.warnings)


def test_unknown_target_lists_the_known_ones():
    with pytest.raises(QuantkitError, match=r"litert.*edge-tpu.* or a \.toml profile, not 'tpu'"):
        quantkit.inspect(cnn()[0], target="tpu")


def test_new_target_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "picky.py").write_text(
        "from quantkit.targets.target import Target\n"
        "TARGET = Target(name='picky', runtime='litert', op_limits=lambda op, dtype: 'no' * (op.name == 'stem'))\n"
    )
    monkeypatch.setattr(targets, "__path__", [*targets.__path__, str(tmp_path)])
    for finder in ("_module_targets", "builtin_targets"):
        monkeypatch.setattr(catalog, finder, getattr(catalog, finder).__wrapped__)
    result = quantize(cnn, target="picky")
    del sys.modules["quantkit.targets.picky"]
    assert by_name(result, "reason")["stem"] == "no" and by_name(result, "precision")["block/conv"] == "int8"


@pytest.mark.parametrize(
    ("ops", "written"), [(["AVERAGE_POOL_2D"], "AVERAGE_POOL_2D"), (["AVERAGE_POOL_2D", "MEAN"], "MEAN")]
)
def test_op_is_not_replaced_by_one_that_the_accelerator_lacks(profile, ops, written):
    profile.write_text(f"ops = {ops}")
    net = Net()
    window = {"filterHeight": 4, "filterWidth": 4, "strideH": 4, "strideW": 4}
    model = net.build(net("AVERAGE_POOL_2D", net.input((1, 4, 4, 2)), shape=(1, 1, 1, 2), **window))
    result = quantize((model, normal(8, 4, 4, 2)), target=profile)
    assert ([op.type for op in result.ops], result.deployment.unaccelerated) == ([written], ())


def newer_than_the_edge_tpu(middle):
    net = Net()
    return net.build(middle(net, net.conv(net.input((1, 4, 4, 3)), 8))), normal(16, 4, 4, 3)


def upsampled(activation):
    def build(net, x):
        operands = [1, 8, 8, 4], net.normal(4, 2, 2, 8), x, net.normal(4)
        options = {"strideH": 2, "strideW": 2, "fusedActivationFunction": activation}
        return net("TRANSPOSE_CONV", *operands, shape=(1, 8, 8, 4), **options)

    return build


def grouped(net, x):
    return net.conv(x, weights=net.normal(4, 3, 3, 4, scale=0.2))


@pytest.mark.parametrize(
    "middle", [grouped, upsampled(codes.RELU), upsampled(codes.RELU6), lambda net, x: net("GELU", x)]
)
def test_the_edge_tpu_gets_only_versions_that_its_compiler_parses(middle):
    model, samples = newer_than_the_edge_tpu(middle)
    result = quantize((model, samples), target="edge-tpu")
    assert all(op.version <= highest_version(op.kind, (2, 6, 0)) for op in load(result.to_bytes()).ops())
    assert result.deployment.unaccelerated == ()
    assert tracking(model, result.to_bytes(), samples) > 28


def test_an_op_whose_integer_form_is_too_new_stays_float():
    result = quantize(newer_than_the_edge_tpu(lambda net, x: net("EXP", x, name="it")), target="edge-tpu")
    assert by_name(result, "precision")["it"] == "float" and "op version" in by_name(result, "reason")["it"]
    assert [op.version for op in load(result.to_bytes()).ops() if op.kind == "EXP"] == [1]


def test_an_op_that_is_too_new_in_any_form_is_refused():
    with pytest.raises(QuantkitError, match="ATAN2 it: the target has no such op"):
        quantize(newer_than_the_edge_tpu(lambda net, x: net("ATAN2", x, x, name="it")), target="edge-tpu")


def test_a_profile_caps_the_version_of_one_op(profile):
    profile.write_text(f"{PROFILE}[limits.CONV_2D]\nmax_version = 5\n")
    content = quantize(newer_than_the_edge_tpu(grouped), target=profile).to_bytes()
    assert kinds(content) == ["CONV_2D", "SPLIT", "CONV_2D", "CONV_2D", "CONCATENATION"]


@pytest.mark.parametrize("release", ["2.10", '"two"', '"2"'])
def test_a_release_must_be_a_version_in_quotes(profile, release):
    profile.write_text(f"release = {release}\n{PROFILE}")
    with pytest.raises(QuantkitError, match="release must be a TFLite version in quotes"):
        Recipe(target=profile)


@pytest.mark.parametrize(("constants", "on_cpu"), [([0], []), ([1], ["CONCATENATION"]), ([0, 0], ["CONCATENATION"])])
def test_the_edge_tpu_joins_no_constant_but_one_of_zeros(constants, on_cpu):
    def joined(net, x):
        others = [np.full((1, 4, 4, 1), value, np.float32) for value in constants]
        return net("CONCATENATION", x, *others, axis=3, shape=(1, 4, 4, 8 + len(others)))

    deployment = quantize(newer_than_the_edge_tpu(joined), target="edge-tpu").deployment
    assert [op.type for op in deployment.unaccelerated] == on_cpu
