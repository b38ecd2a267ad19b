import numpy as np
import pytest

from quantkit.kernels.divergence import divergence_sums
from quantkit.kernels.measures import WORST_RATIO
from quantkit.language.decoder import find_decoder
from tests.builder import Net, load, normal, serialize
from tests.language.decoders import Tiny, log_softmax


@pytest.mark.parametrize("mask", [None, "float32", "bool"])
def test_a_decoder_is_recognized_whatever_its_signatures_are_called(mask):
    tiny = Tiny(mask=mask)
    decoder = find_decoder(load(serialize({"b": tiny.signature(16), "a": tiny.signature(1), "c": tiny.signature(4)})))
    assert (decoder.context, decoder.vocabulary, decoder.decode.entry) == (48, 96, 1)
    assert [reader.length for reader in decoder.prefills] == [4, 16]
    assert [port.name for port in decoder.entries[1].outputs] == ["logits"]
    assert len(decoder.entries[1].caches) == 4


def test_a_recurrent_model_is_no_decoder():
    net = Net()
    state = net.input([1, 8], "state")
    assert find_decoder(load(net.build(net("ADD", state, net.input([1, 8]), name="state")))) is None


@pytest.mark.parametrize(("count", "lengths"), [(0, []), (1, [1]), (3, [20]), (22, [20, 20]), (43, [20, 20, 1, 1, 1])])
def test_a_prompt_takes_few_calls_and_stays_inside_the_caches(count, lengths):
    calls = find_decoder(load(Tiny(prefill=20).build())).prefill(np.arange(1, count + 1))
    assert [len(call.inputs[1]) for call in calls] == lengths
    assert [token for call in calls for token in call.inputs[0][0] if token] == list(range(1, count + 1))
    assert [place for call in calls for place in call.inputs[1]] == [*range(count), *[0] * (sum(lengths) - count)]


def test_the_divergence_is_the_mean_over_positions_and_ignores_a_shift():
    expected, actual = 3 * normal(5, 40), 3 * normal(5, 40, seed=2)
    p, q = log_softmax(expected), log_softmax(actual)
    assert divergence_sums(expected, actual + 7).noise_ratio == pytest.approx((np.exp(p) * (p - q)).sum() / 5, 1e-5)


def test_a_token_that_both_rule_out_counts_for_nothing_and_a_nan_for_everything():
    row = np.float32([[0, 1, -np.inf]])
    assert divergence_sums(row, row).noise_ratio == 0
    assert divergence_sums(row, np.float32([[0, np.nan, 0]])).noise_ratio == WORST_RATIO
