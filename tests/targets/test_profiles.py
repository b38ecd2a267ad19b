"""Accelerators described in TOML, and how targets are found."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Recipe, targets
from quantkit.cli.main import run
from quantkit.targets import catalog
from quantkit.targets.placement import place_ops
from quantkit.targets.profiles import parse_profile
from tests.builder import Net, load, normal, quantized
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
        with pytest.raises(QuantkitError, match=f"my-npu computes {limit}. Use --scheme int8."):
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
