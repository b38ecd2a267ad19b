import numpy as np
import pytest

from quantkit.algorithms.rotation.folding import rotate
from quantkit.algorithms.rotation.stream import NotRotatable
from quantkit.formats.exporter import model_bytes
from quantkit.kernels.hadamard import keeping_means, random_rotation
from quantkit.language.decoder import find_decoder
from quantkit.language.window import window_of
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from tests.builder import call, interpreter, kinds, load, sqnr
from tests.language.decoders import Tiny, logits, token_ids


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
