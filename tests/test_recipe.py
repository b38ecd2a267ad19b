"""Rules, and recipes on disk."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Recipe, Rule
from quantkit.cli.main import run
from tests.builder import kinds, worst_sqnr
from tests.networks import by_name, cnn, layers, quantize
from tests.runtimes import python_for

VERSION_1 = Path(__file__).parent / "release" / "0.1.0" / "recipe.toml"
PRECISIONS = ("int8", "int16", "dynamic", "weight-only", "float16", "float")


def with_rules(*rules, **options):
    return quantize(cnn, recipe=Recipe(rules=rules), **options)


@pytest.mark.parametrize(("body", "head"), list(itertools.permutations(PRECISIONS, 2)))
def test_any_two_precisions_meet_in_one_model(body, head):
    result = with_rules(Rule(precision=body), Rule(name="head/*", precision=head))
    precisions = by_name(result, "precision")
    assert [precisions[name] for name in ("stem", "block/conv", "head/hidden", "head/logits")] == [body] * 2 + [
        head
    ] * 2
    assert min(worst_sqnr(cnn()[0], result.to_bytes(), cnn()[1], xnnpack=xnnpack) for xnnpack in (True, False)) > 28


@pytest.mark.parametrize("target", ["litert", "tflite-runtime", "micro"])
def test_mixed_regions_run_on_each_target(target):
    rules = Rule(name="block/*", precision="int16"), Rule(name="head/logits", precision="float")
    result = with_rules(*rules, target=target, runtime_python=python_for(target))
    assert [x.data.dtype for x in layers(result)] == ["int8", "int16", "int16", "int8", "float32"]
    assert result.comparison.runtime == target and result.comparison.sqnr_db > 28


def test_casts_stand_only_at_the_borders_of_regions():
    result = with_rules(Rule(name="block/conv", precision="int16"))
    assert [kind for kind in kinds(result.to_bytes()) if "QUANTIZE" in kind] == ["QUANTIZE"] * 3 + ["DEQUANTIZE"]


def test_later_rule_overrides_only_what_it_sets():
    result = with_rules(Rule(op="FULLY_*", precision="int16", weight_bits=4), Rule(name="*logits", weight_bits=8))
    assert [(x.data.dtype, x.weights.dtype) for x in layers(result)[3:]] == [("int16", "int4"), ("int16", "int8")]


def test_rule_overrides_the_care_for_the_first_layer():
    assert by_name(with_rules(Rule(name="stem", weight_bits=4)), "weight_bits")["stem"] == 4


def test_per_tensor_rule_overrides_the_recipes_blocks():
    result = with_rules(Rule(name="head/logits", per_tensor=True), scheme="dynamic", weight_bits=4, block_size=32)
    hidden, logits = (x.weights.quantization for x in layers(result)[3:])
    assert hidden.details and len(logits.scales) == 1


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("DEPTHWISE_CONV_2D", {"block/depthwise"}), ("head/*", {"head/hidden", "head/logits"}), ("stem", {"stem"})],
)
def test_keep_float_takes_a_type_or_names(pattern, expected):
    result = quantize(cnn, keep_float=pattern)
    assert {op.name for op in result.ops if op.reason == "a rule keeps it float"} == expected


@pytest.mark.parametrize(
    ("rule", "near"),
    [
        (Rule(name="head/logit", precision="float"), "head/logits"),
        (Rule(op="CONV2D", precision="float"), "CONV_2D"),
        (Rule(op="CONV_2D", name="head/*", precision="float"), "head/"),
        (Rule.keeping_float("conv_2d"), "CONV_2D"),
    ],
)
def test_rule_that_matches_nothing_gives_near_names(rule, near):
    with pytest.raises(QuantkitError, match=f"matches no op.*: .*{near}"):
        with_rules(rule)


@pytest.mark.parametrize(
    "flags",
    [
        "--effort balanced --samples 16 --seed 5",
        "--effort fast --scheme int16 --io int8 --input-range -3,3 --keep-float head/h* --per-tensor",
        "--effort fast --scheme dynamic --weight-bits 4 --block-size 32",
    ],
)
def test_saved_recipe_makes_the_same_bytes(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(cnn()[0])
    np.save("samples.npy", cnn()[1])
    command = ["quantize", "model.tflite", "--data", "samples.npy"]
    assert run([*command, "-o", "first.tflite", "--save-recipe", "recipe.toml", *flags.split()]) == 0
    assert run([*command, "-o", "second.tflite", "--recipe", "recipe.toml"]) == 0
    assert Path("first.tflite").read_bytes() == Path("second.tflite").read_bytes()


def test_version_1_keeps_its_meaning():
    result = quantkit.quantize(*cnn(), recipe=VERSION_1)
    assert [(op.precision, op.weight_bits) for op in result.ops if op.name != "flatten"] == [
        ("int8", 8),
        ("int8", 8),
        ("int16", 8),
        ("dynamic", 4),
        ("float", None),
    ]
    assert layers(result)[3].weights.quantization.details.blockSize == 64
    assert (result.samples, result.inputs[0].dtype) == (16, "uint8")


def test_options_override_the_recipe():
    assert quantkit.quantize(*cnn(), recipe=VERSION_1, io="int8").recipe.io == "int8"


def test_any_text_survives_saving(tmp_path):
    recipe = Recipe(feedback={'a "b"': "c.d"}, rules=[Rule(name='é"\\\n[x]', precision="float")])
    recipe.save(tmp_path / "recipe.toml")
    assert Recipe.load(tmp_path / "recipe.toml") == recipe


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_saved_on_windows(tmp_path, encoding):
    (tmp_path / "recipe.toml").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert Recipe.load(tmp_path / "recipe.toml") == Recipe.load(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('scheme = "int8"', "version = 1"),
        ("version = 2", "newer quantkit"),
        ("version = 1\nscheme = int8", "not valid TOML.*line 2"),
        ("version = 1\nweight-bits = 4", "nearest are weight_bits"),
        ('version = 1\nscheme = "int4"', "one of int8, int16"),
        ('version = 1\nweight_bits = "4"', "one of 8, 4, 3, 2"),
        ('version = 1\n[rules]\nop = "ADD"', r"\[\[rules\]\]"),
        ('version = 1\n[[rules]]\nop = "ADD"', "rule 1.*sets nothing"),
        ('version = 1\n[[rules]]\nop = ["ADD"]\nprecision = "float"', "must be text"),
        ('version = 1\n[[rules]]\nprecision = "float"\nscheme = "int16"', "scheme.*before the first"),
        ('version = 1\ninput_range = "09"', "minimum and a maximum"),
        ('[{"regex": ".*", "operation": "*"}]', "JSON"),
    ],
)
def test_faulty_recipe_names_the_fault(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(QuantkitError, match=rf"recipe\.toml.*{message}"):
        Recipe.load(tmp_path / "recipe.toml")


@pytest.mark.parametrize("page", ["recipes.md", "migrating.md"])
def test_documented_recipe_loads(tmp_path, page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    (tmp_path / "recipe.toml").write_text(text.split("```toml\n")[1].split("```")[0])
    assert Recipe.load(tmp_path / "recipe.toml").rules[0].op == "FULLY_CONNECTED"
