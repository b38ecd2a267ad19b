"""A damaged file gives a result or a message. Set QUANTKIT_MUTATIONS to a number of inputs for a longer run."""

import functools
import os
import random

import numpy as np
import pytest

import quantkit
from quantkit.errors import InternalError
from tests.builder import load, quantized
from tests.formats import mutations
from tests.formats.test_round_trip import shipped
from tests.pipeline import test_numeric_traps as traps
from tests.pipeline import test_shipped_files as files
from tests.pipeline import test_state as state
from tests.pipeline.random_graphs import random_model

COUNT = int(os.environ.get("QUANTKIT_MUTATIONS", "250"))
QUICK = {"jobs": 1, "timeout": 2}
MODELS = (
    shipped,
    state.ring_buffer,
    files.detection_model,
    functools.partial(files.trained, files.fake),
    functools.partial(files.trained, files.pair),
    functools.partial(files.one_layer, "sparse float16"),
    functools.partial(files.one_layer, "sparse blocks"),
    functools.partial(traps.attention, "product", -1e9),
    functools.partial(traps.layer_norm, "plain"),
    lambda: quantized(files.three_layers(), np.eye(32), keep_float="second"),
    lambda: quantized(files.three_layers(), scheme="dynamic", weight_bits=4, block_size=32),
    *(functools.partial(random_model, seed) for seed in range(12)),
)
RECIPE = quantkit.Recipe(
    io="int8",
    input_range=(-1, 1),
    effort="fast",
    ranges="mse",
    samples=4,
    state="reset",
    feedback={"next": "h"},
    rules=(
        quantkit.Rule(op="FULLY_*", weight_bits=4, per_tensor=True),
        quantkit.Rule(name="next", at="0#2", precision="int16", ranges="percentile"),
        quantkit.Rule(op="FULLY_*", precision="dynamic", per_tensor=False, block_size=32),
    ),
)


@functools.cache
def subject(make):
    model, values = make(), np.random.default_rng(0)
    graph, signature = load(model).subgraphs[0], load(model).signatures[0]
    return model, {name: values.random((4, *graph.inputs[at].shape)) for name, at in signature.inputs.items()}


@functools.cache
def statistics(make):
    return quantkit.calibrate(*subject(make), **QUICK)


def use_a_damaged_model(chance, path):
    model, data = subject(chance.choice(MODELS))
    damaged = chance.choice([mutations.damaged_bytes, mutations.damaged_fields, mutations.damaged_fields])(
        model, chance
    )
    path.write_bytes(damaged)
    verbs = [
        lambda: quantkit.inspect(path),
        lambda: quantkit.compare(model, path, data, layers=chance.random() < 0.3, **QUICK),
        lambda: quantkit.quantize(path, scheme=chance.choice(["int8", "dynamic", "weight-only", "float16"]), **QUICK),
        lambda: quantkit.quantize(path, data, effort="fast", io=chance.choice(["float", "uint8"]), **QUICK),
        lambda: quantkit.quantize(path, data, effort=chance.choice(["fast"] * 3 + ["balanced"]), **QUICK),
    ]
    return chance.choice(verbs)()


def use_damaged_statistics(chance, path):
    make = chance.choice(MODELS)
    statistics(make).save(path)
    path.write_bytes(mutations.damaged_statistics(path.read_bytes(), chance))
    options = {
        "ranges": chance.choice(["minmax", "mse", "percentile", "entropy"]),
        "io": chance.choice(["float", "int8"]),
    }
    return quantkit.quantize(subject(make)[0], stats=path, **options, **QUICK)


def use_a_damaged_recipe(chance, path):
    RECIPE.save(path)
    path.write_bytes(mutations.damaged_recipe(path.read_bytes(), chance))
    model, data = subject(state.explicit_state)
    return quantkit.quantize(model, {"x": data["x"]}, recipe=path, **QUICK)


def outcome(seed, path):
    chance = random.Random(seed)
    use = chance.choice([use_a_damaged_model] * 4 + [use_damaged_statistics, use_a_damaged_recipe])
    try:
        use(chance, path).to_dict()
    except quantkit.QuantkitError as error:
        if isinstance(error, InternalError):
            raise
        assert 20 < len(str(error)) < 3000
        return use, "refused"
    return use, "accepted"


@pytest.mark.parametrize("seed", [1869, 2702, 2934, 6530, 7325, 8756])
def test_damage_that_the_long_run_found(seed, tmp_path):
    assert outcome(seed, tmp_path / "damaged")[0] is use_a_damaged_model


@pytest.mark.slow
def test_damaged_files(tmp_path):
    seen = set()
    for seed in range(COUNT):
        try:
            seen.add(outcome(seed, tmp_path / "damaged"))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert len(seen) == 6, "each kind of file must be both refused and accepted, or the damage proves little"
