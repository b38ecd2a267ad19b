import numpy as np
import pytest

import quantkit
from quantkit.algorithms.equalization.caches import with_caches_equalized
from quantkit.algorithms.rotation.folding import rotate
from quantkit.algorithms.rotation.heads import with_values_turned
from quantkit.algorithms.rotation.inputs import with_inputs_turned
from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.formats.exporter import model_bytes
from quantkit.graph.constants import real_values
from quantkit.kernels.hadamard import keeping_means, random_rotation
from quantkit.language.decoder import find_decoder
from quantkit.language.window import flat_step, window_of
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from tests.builder import call, interpreter, kinds, load, normal, sqnr
from tests.language.decoders import Tiny, logits, token_ids
from tests.language.exports import PREFILL, Export, Runtime, files_in, text_of


@pytest.mark.parametrize("size", [1, 2, 9, 64, 72])
def test_a_rotation_is_orthogonal_and_spreads_each_channel(size):
    rotation = random_rotation(size, np.random.default_rng(size))
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(size), atol=1e-12)
    assert np.abs(rotation).max() <= np.sqrt(2 / size)
    keeping = keeping_means(rotation)
    np.testing.assert_allclose(keeping @ keeping.T, np.eye(size), atol=1e-12)
    np.testing.assert_allclose(keeping.sum(axis=0), 1)


def rotated(tiny, tmp_path):
    model = prepare(load(tiny.build()), Recipe(scheme="dynamic"))
    return rotate(model, 0, tmp_path / "weights").model


@pytest.mark.parametrize(
    "tiny", [Tiny(), Tiny(tied=False, bias=True), Tiny(composites=False), Tiny(norm="layer", bias=True)], ids=range(4)
)
def test_every_signature_keeps_its_function(tiny, tmp_path):
    model = rotated(tiny, tmp_path)
    content = model_bytes(model)
    tokens = token_ids(16)
    expected = logits(tiny.build(), tokens)
    assert sqnr(expected, logits(content, tokens)) > 90
    assert sqnr(expected, call(interpreter(model_bytes(window_of(model, find_decoder(model), 16))), tokens)[0]) > 90
    assert kinds(content).count("STABLEHLO_COMPOSITE") == kinds(tiny.build()).count("STABLEHLO_COMPOSITE")
    # A tied head costs one small layer. Nothing that was stored once is now stored twice.
    assert len(content) < len(tiny.build()) + tiny.tied * 4 * tiny.width**2 + 8000


def test_the_loud_channels_are_spread(tmp_path):
    def loudness(model):
        table = next(op for op in model.ops() if op.kind == "EMBEDDING_LOOKUP").input(1).values
        return table.std(axis=0).max() / table.std()

    assert loudness(load(Tiny().build())) > 3
    assert loudness(rotated(Tiny(), tmp_path)) < 1.6


def test_a_norm_on_what_a_block_adds_is_named_as_the_obstacle(tmp_path):
    with pytest.raises(NotRotatable, match=r"the ADD at \d+#\d+ adds a norm's result to the residual stream"):
        rotated(Tiny(norm="sandwich"), tmp_path)


def turned(export, change):
    """What the change gives, once its prefill and decode have shown the logits of the model in numpy."""
    model = load(export.models()["PREFILL_DECODE"])
    decoder = find_decoder(model)
    changed, found = change(model, decoder, flat_step(decoder))
    tokens = text_of(30)
    assert sqnr(export.logits(tokens)[PREFILL:], Runtime([model_bytes(changed)]).logits(tokens)) > 80
    return changed, found


def weights_named(model, name):
    return next(op.input(1).values for op in model.ops() if op.name == name and op.kind == "FULLY_CONNECTED")


def spread(values):
    """The loudest row against the quietest."""
    lengths = np.linalg.norm(values.reshape(len(values), -1), axis=1)
    return lengths.max() / lengths.min()


@pytest.mark.parametrize("export", [Export(), Export(gpu=True), Export(sandwich=True)], ids=range(3))
def test_each_heads_values_are_turned_in_every_signature(export):
    model, readers = turned(export, lambda *found: with_values_turned(*found, seed=0))
    assert len(readers) == 2
    assert spread(export.weights["v0"]) > 5 and spread(weights_named(model, "v0")) < 2.5


def test_inputs_that_no_weight_can_turn_get_one_small_layer_for_all_their_readers():
    model, added = turned(Export(sandwich=True), lambda model, _, step: with_inputs_turned(model, step, (), seed=0))
    # Four in each block. The prefill stops at the last block's keys and values, and the head shares the table.
    assert len(added) == 8 + 5 and set(added) <= {op.key for op in model.ops()}


@pytest.mark.parametrize("sandwich", [False, True])
def test_equalizing_the_caches_keeps_the_pairs_that_the_positions_turn(sandwich):
    peaks = {f"kv_cache_{kind}_{block}": 2.0 ** normal(32, seed=int(block)) for kind in "kv" for block in "01"}
    export = Export(sandwich=sandwich)
    model, left = turned(export, lambda *found: with_caches_equalized(*found, peaks, lambda _: False))
    assert not left
    assert np.array_equal(weights_named(model, "k0"), export.weights["k0"]) == sandwich
    assert not np.array_equal(weights_named(model, "v0"), export.weights["v0"])


@pytest.mark.parametrize(("grid", "block_size"), [(32, 32), (64, None)])
@pytest.mark.parametrize("data", [None, text_of(16, 40)], ids=["no text", "text"])
def test_weights_on_a_grid_stay_on_it_and_are_not_rotated(grid, block_size, data):
    export = Export(grid=grid)
    result = quantkit.quantize(export.task(), data, scheme="dynamic", weight_bits=4, block_size=block_size, jobs=1)
    stored = {op.name: op.input(1) for op in load(files_in(result.to_bytes())[0]).ops() if op.kind == "FULLY_CONNECTED"}
    for name in ("q0", "v1", "up0", "o1"):
        np.testing.assert_array_equal(real_values(stored[name]), export.weights[name])
    assert data is None or "lie on a grid" in result.steps[0].outcome
