"""--max-ram and --max-size, from the flag to the file, with the arena checked on Micro apart from quantkit."""

import json
from functools import cache

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.cli.main import run as command
from quantkit.graph.codes import RELU
from tests.builder import Net, kinds, load, normal, worst_sqnr
from tests.language.bundles import task, task_members
from tests.runtimes import python_for

QUICK = {"effort": "fast", "jobs": 1}
PHOTOS = normal(24, 32, 32, 3)
ROWS = normal(120, 64)


@cache
def cnn():
    """Its input takes 3,072 bytes, and its widest layer 49,152 with its own."""
    net = Net()
    x = net.depthwise(net.conv(net.input([1, 32, 32, 3], "photo"), 24, activation=RELU, name="stem"), activation=RELU)
    x = net.conv(net.conv(net.conv(x, 8, stride=2, activation=RELU), 32, stride=2, activation=RELU), 64, stride=2)
    return net.build(net.conv(x, 8, size=1, name="features"))


@cache
def branches(width=64):
    """Four layers of 64 outputs. The model's own hears the first far more than the others."""
    net = Net()
    x = net.input([1, width])
    total = net.dense(x, 64, name="loud")
    for number in range(3):
        total = net(
            "ADD", total, net.dense(x, weights=net.normal(64, width, scale=0.08 * width**-0.5), name=f"quiet{number}")
        )
    return net.build(total)


def on_micro(content, arena_bytes, values):
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    interpreter.set_input(np.resize(values, interpreter.get_input_details(0)["shape"]), 0)
    interpreter.invoke()
    return interpreter.get_output(0).copy()


def for_micro(model, data, **options):
    python_for("micro")
    return quantkit.quantize(model, data, **{"target": "micro", **QUICK, **options})


@pytest.fixture(scope="module")
def plain():
    return for_micro(cnn(), PHOTOS)


def steps(result):
    return {step.step: step for step in result.budgets.steps}


def bits(result):
    return {op.name: op.weight_bits for op in result.ops if op.weight_bits}


STORED = np.random.default_rng(0).integers(-128, 128, 3072).astype(np.int8)


def test_a_budget_that_is_met_as_it_is_changes_no_byte(plain):
    result = for_micro(cnn(), PHOTOS, max_ram=10**6, max_size=10**6)
    assert result.to_bytes() == plain.to_bytes() and plain.budgets is None
    assert (result.budgets.met, result.budgets.steps) == (True, ())


def test_the_model_runs_in_an_arena_of_the_budget_with_the_same_outputs(plain):
    result = for_micro(cnn(), PHOTOS, max_ram=30_000)
    assert result.budgets.met and result.budgets.ram_bytes == result.deployment.arena_bytes <= 30_000
    assert np.array_equal(on_micro(result.to_bytes(), 30_000, STORED), on_micro(plain.to_bytes(), 10**5, STORED))
    assert (
        sum(step.ram_bytes for step in result.budgets.steps) == plain.deployment.arena_bytes - result.budgets.ram_bytes
    )
    assert sum(step.size_bytes for step in result.budgets.steps) == plain.size_bytes - result.size_bytes
    assert {"SLICE", "CONCATENATION"} < set(result.deployment.ops_to_register)
    looser = for_micro(cnn(), PHOTOS, max_ram=45_000)
    assert 0 < steps(looser)["stripes"].added_work < steps(result)["stripes"].added_work
    assert quantkit.quantize(cnn(), PHOTOS, recipe=result.recipe).to_bytes() == result.to_bytes()


@pytest.mark.parametrize(("budget", "cause"), [("2KB", "3,072 bytes"), ("8KB", "At its peak")])
def test_a_budget_out_of_reach_exits_1_with_the_nearest_model(tmp_path, capsys, plain, budget, cause):
    (tmp_path / "in.tflite").write_bytes(cnn())
    np.save(tmp_path / "x.npy", PHOTOS)
    files = [str(tmp_path / "in.tflite"), "--data", str(tmp_path / "x.npy"), "-o", str(tmp_path / "out.tflite")]
    assert command(["quantize", *files, "--target", "micro", "--effort", "fast", "--max-ram", budget, "--json"]) == 1
    printed = capsys.readouterr()
    budgets = json.loads(printed.out)["budgets"]
    assert not budgets["met"] and cause in budgets["limit"] and budgets["limit"] in printed.err
    assert budgets["ram_bytes"] < 0.6 * plain.deployment.arena_bytes
    nearest = on_micro((tmp_path / "out.tflite").read_bytes(), budgets["ram_bytes"], STORED)
    assert np.array_equal(nearest, on_micro(plain.to_bytes(), 10**5, STORED))


def test_names_go_before_any_accuracy_does(plain):
    result = for_micro(cnn(), PHOTOS, max_size=plain.size_bytes - 50)
    assert list(steps(result)) == ["names"] and set(bits(result).values()) == {8}
    assert {tensor.name for tensor in load(result.to_bytes()).subgraphs[0].tensors()} == {"", "photo", "features"}
    assert np.array_equal(on_micro(result.to_bytes(), 10**5, STORED), on_micro(plain.to_bytes(), 10**5, STORED))


@pytest.mark.parametrize("settings", [{}, {"scheme": "dynamic"}])
def test_the_layers_that_matter_least_get_4_bits(settings):
    wide = quantkit.quantize(branches(), ROWS, **QUICK, **settings)
    result = quantkit.quantize(branches(), ROWS, max_size=wide.size_bytes - 5000, **QUICK, **settings)
    assert result.budgets.met and len(result.to_bytes()) <= wide.size_bytes - 5000
    assert bits(result) == {"loud": 8, "quiet0": 4, "quiet1": 4, "quiet2": 4}
    saving = steps(result)["narrow weights"]
    assert saving.size_bytes == wide.size_bytes - result.size_bytes
    lost_db = worst_sqnr(branches(), wide.to_bytes(), ROWS) - worst_sqnr(branches(), result.to_bytes(), ROWS)
    assert saving.lost_db == pytest.approx(lost_db, abs=1)
    assert quantkit.quantize(branches(), ROWS, recipe=result.recipe).to_bytes() == result.to_bytes()


def test_tables_go_below_4_bits_and_any_runtime_can_compare_them():
    model, rows = branches(256), normal(40, 256)
    four = for_micro(model, rows, weight_bits=4)
    assert "TFLM_DECODE" not in kinds(four.to_bytes())
    result = for_micro(model, rows, max_size=four.size_bytes - 1500)
    assert result.budgets.met and "TFLM_DECODE" in result.deployment.ops_to_register
    assert bits(result)["loud"] > bits(result)["quiet0"] and any("look-up tables" in text for text in result.warnings)
    elsewhere, there = (quantkit.compare(model, result.to_bytes(), rows, runtime=r) for r in ("litert", "micro"))
    assert elsewhere.sqnr_db == pytest.approx(there.sqnr_db, abs=0.5) and there.sqnr_db > 12
    assert "expanded" in elsewhere.notes[-1]


def test_no_accuracy_is_given_up_to_ruin_for_a_size_out_of_reach():
    result = for_micro(branches(), ROWS, max_size=1000)
    assert not result.budgets.met and not result.damaged and min(bits(result).values()) > 2
    assert f"has {result.size_bytes} bytes" in result.budgets.limit and "Even with 2-bit" in result.budgets.limit


def test_with_no_samples_no_layer_is_narrowed_blindly():
    result = quantkit.quantize(branches(), scheme="dynamic", max_size=12_000)
    assert set(bits(result).values()) == {8} and "found on samples" in result.budgets.limit
    assert result.warning_kinds[0] == "budget"


@pytest.mark.parametrize(("spare_ram", "large_bits"), [(7000, 4), (3000, 8)])
def test_a_large_layer_is_unpacked_in_pieces_or_else_stays_wide(spare_ram, large_bits):
    net = Net()
    x = net.dense(net.input([1, 600]), 32, RELU, name="large")
    for _ in range(3):
        x = net.dense(net.dense(x, 64, RELU), 32)
    model, rows = net.build(x), normal(40, 600)
    wide = for_micro(model, rows, per_tensor=True)
    room = {"max_ram": wide.deployment.arena_bytes + spare_ram, "max_size": wide.size_bytes - spare_ram - 1500}
    result = for_micro(model, rows, per_tensor=True, **room)
    assert result.budgets.met and bits(result)["large"] == large_bits and min(bits(result).values()) < 8
    assert ("pieces" in steps(result)) == (large_bits == 4)
    assert on_micro(result.to_bytes(), room["max_ram"], STORED).size == 32


def test_tune_narrows_by_itself_and_checks_both_budgets():
    wide = for_micro(branches(), ROWS)
    budgets = {"min_sqnr": 20, "max_size": wide.size_bytes - 5000, "max_ram": 12_000}
    tuned = quantkit.tune(branches(), ROWS, target="micro", **budgets, **QUICK)
    assert tuned.met and [check.budget for check in tuned.checks] == ["min_sqnr", "max_ram", "max_size"]
    assert bits(tuned.model)["loud"] == 8 and tuned.model.size_bytes <= budgets["max_size"]
    assert quantkit.quantize(branches(), ROWS, recipe=tuned.recipe).to_bytes() == tuned.to_bytes()


def two_faults():
    """8 bits lose a small signal on a large offset twice: in 8,000 values, which cannot run in stripes, and in 16."""
    net = Net()

    def faulty(rows, offset, name):
        raised = net("ADD", net.dense(net.input([rows, 4]), 4), np.float32([offset, -offset] * 2), name=name)
        return net.dense(net("SUB", net("ABS", raised), offset), 4)

    model = net.build(faulty(2000, 90.0, "wide"), faulty(4, 900.0, "narrow"))
    return model, {"x0": normal(90, 2000, 4), "x1": normal(90, 4, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["quantize", "tune"])
def test_the_searches_raise_only_what_the_ram_has_room_for(verb):
    model, data = two_faults()
    room = for_micro(model, data).deployment.arena_bytes + 3000

    def made(**budget):
        if verb == "tune":
            return quantkit.tune(model, data, min_sqnr=25, target="micro", **QUICK, **budget).model
        return for_micro(model, data, effort="balanced", **budget)

    free, bound = made(), made(max_ram=room)
    assert free.deployment.arena_bytes > room >= bound.deployment.arena_bytes
    free_ops, bound_ops = ({op.name: op.precision for op in one.ops} for one in (free, bound))
    assert (free_ops["wide"], bound_ops["wide"], bound_ops["narrow"]) == ("int16", "int8", "int16")


@pytest.mark.slow
def test_vela_is_told_to_spend_less_ram():
    python_for("vela")
    usual = for_micro(cnn(), PHOTOS, target="ethos-u").deployment.arena_bytes
    result = for_micro(cnn(), PHOTOS, target="ethos-u", max_ram=usual * 0.7, max_size=10**6)
    vela = result.deployment.vela
    assert result.budgets.met and result.budgets.ram_bytes == result.deployment.arena_bytes
    assert any(vela.flags in warning for warning in result.warnings)
    assert vela.flags in steps(result)["compiler"].detail and result.budgets.size_bytes == vela.file_bytes


def test_a_report_shows_the_layers_of_a_model_in_stripes(tmp_path):
    result = for_micro(cnn(), PHOTOS, max_ram=30_000, max_size=33_000, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "report" not in result.warning_kinds and "stem" in page and steps(result)["stripes"].detail in page
    diagnosis = quantkit.compare(cnn(), result, PHOTOS, layers=True).diagnosis
    assert not diagnosis.unmatched and min(layer.own_sqnr_db for layer in diagnosis.layers) > 10
    of_the_file = quantkit.compare(cnn(), result.to_bytes(), PHOTOS, layers=True)
    assert of_the_file.diagnosis is None and "NOT DIAGNOSED" in of_the_file.warnings[-1]


def test_a_budget_of_size_is_for_a_whole_bundle():
    net = Net()
    members = {"model.tflite": net.build(net.dense(net.dense(net.input([1, 64]), 800), 64)), "rest.bin": bytes(9000)}
    result = quantkit.quantize(task(members), ROWS, max_size=120_000, **QUICK)
    assert result.budgets.met and len(result.to_bytes()) <= 120_000 and 4 in bits(result).values()
    assert task_members(result.to_bytes())["rest.bin"] == members["rest.bin"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_ram": 10**5}, "cannot be measured for litert"),
        ({"max_ram": 0, "target": "micro"}, "more than 0"),
        ({"max_size": "1MB"}, "number of bytes"),
        ({"max_size": float("nan")}, "number of bytes"),
        ({"weight_bits": 3}, "does not take 3-bit"),
    ],
)
def test_a_budget_that_cannot_be_judged_is_refused(settings, cause):
    with pytest.raises(QuantkitError, match=cause):
        quantkit.quantize(branches(), ROWS, **QUICK, **settings)


def test_ram_is_never_judged_without_micro(monkeypatch):
    monkeypatch.setattr("quantkit.device.limits.find_runtime", lambda *_: None)
    with pytest.raises(QuantkitError, match="needs TFLite Micro, to measure"):
        quantkit.quantize(branches(), ROWS, target="micro", max_ram=10**5)
