"""tune on a decoder."""

import pytest

import quantkit
from tests.builder import load
from tests.language.decoders import Tiny, kl, own_text, token_ids

FOUR_BITS = {"scheme": "dynamic", "weight_bits": 4, "block_size": 32, "samples": 16, "jobs": 1}
TINY = Tiny(blocks=1)
TEXT = own_text(TINY.build(), 60, 48)


@pytest.fixture(scope="module")
def start():
    return quantkit.quantize(TINY.build(), TEXT, **FOUR_BITS)


def test_spare_bytes_go_to_the_weight_that_needs_them_in_all_its_readers(start):
    # There is room for one layer to double, and the table, which is also the head, makes most of the error.
    limit = start.size_bytes + 6500
    tuned = quantkit.tune(TINY.build(), TEXT, max_size=limit, **FOUR_BITS)
    assert tuned.met and len(tuned.to_bytes()) <= limit
    wide = [op for op in load(tuned.to_bytes()).ops() if any(tensor.dtype == "int8" for tensor in op.operands)]
    assert [op.name for op in wide] == ["table", "table", "logits"] and len(tuned.raised) == 3
    other_text = token_ids(4, 48, seed=2)
    assert kl(TINY.build(), tuned.to_bytes(), other_text) < 0.7 * kl(TINY.build(), start.to_bytes(), other_text)
    assert quantkit.quantize(TINY.build(), TEXT, recipe=tuned.recipe, jobs=1).to_bytes() == tuned.to_bytes()


def test_a_budget_on_the_divergence_is_met_on_unseen_text(start):
    limit = start.comparison.kl / 3
    tuned = quantkit.tune(TINY.build(), TEXT, max_kl=limit, **FOUR_BITS)
    assert tuned.met and tuned.checked_on == "held-out"
    assert not quantkit.compare(
        TINY.build(), tuned, own_text(TINY.build(), 8, 48, seed=2), max_kl=1.2 * limit, jobs=1
    ).missed
    assert quantkit.compare(TINY.build(), start, TEXT, max_kl=limit, jobs=1).missed


def test_no_budget_is_met_on_text_that_the_float_model_cannot_predict(start):
    (missed,) = quantkit.compare(TINY.build(), start, token_ids(4, 48), max_kl=1, jobs=1).missed
    assert "near chance" in missed
