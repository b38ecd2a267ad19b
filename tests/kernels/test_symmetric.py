import numpy as np
import pytest

from quantkit.kernels import packing, symmetric


def uneven_rows(seed, shape=(12, 64)):
    random = np.random.default_rng(seed)
    return (random.standard_t(4, shape) * 10.0 ** random.uniform(-6, 3, (shape[0], 1))).astype(np.float32)


def error(rows, scales, bits):
    return symmetric.round_nearest(rows, scales, bits) * symmetric.step_sizes(scales, rows.shape[1]) - rows


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("blocks", [1, 4])
def test_8_bit_weights_are_within_half_a_step_and_never_minus_128(seed, blocks):
    rows = uneven_rows(seed)
    scales = symmetric.choose_scales(rows, 8, blocks)
    assert (np.abs(error(rows, scales, 8)) <= 0.5001 * symmetric.step_sizes(scales, 64)).all()
    assert np.abs(symmetric.round_nearest(rows, scales, 8).astype(int)).max() == 127


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("bits", [4, 2])
def test_narrow_scales_beat_those_that_reach_the_peak(seed, bits):
    rows = uneven_rows(seed)
    peak = np.abs(rows).max(axis=1, keepdims=True) / symmetric.levels(bits)[1]
    chosen, plain = (np.square(error(rows, s, bits)).sum(axis=1) for s in (symmetric.choose_scales(rows, bits), peak))
    assert (chosen <= plain * 1.001).all()
    assert (chosen / plain).mean() < 0.9


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_bias_fits_at_the_least_scales(dtype):
    bias = uneven_rows(0, (300, 1))[:, 0]
    scales = symmetric.least_scales(bias, 1e-4, 1e-9)[:, 0].astype(np.float64) * 1e-4
    stored = symmetric.quantize_bias(bias, scales, dtype)
    assert np.abs(stored).max() < symmetric.BIAS_LIMIT
    assert (np.abs(stored * scales - bias) <= 0.51 * scales).all()


@pytest.mark.parametrize("axis", range(4))
def test_rows_go_back_to_the_tensor(axis):
    tensor = np.arange(120).reshape(2, 3, 4, 5)
    assert np.array_equal(symmetric.from_rows(symmetric.as_rows(tensor, axis), tensor.shape, axis), tensor)


@pytest.mark.parametrize("bits", [4, 2])
def test_packing_round_trips_at_every_count(bits):
    low, high = symmetric.levels(bits)
    for count in range(1, 20):
        values = np.random.default_rng(count).integers(low, high + 1, count, np.int8)
        packed = packing.pack_bits(values, bits)
        assert len(packed) == -(-count * bits // 8)
        assert np.array_equal(packing.unpack_bits(packed, bits, count), values)


def test_the_first_value_takes_the_lowest_bits():
    assert packing.pack_bits(np.array([1, -1, -8], np.int8), 4).tolist() == [0xF1, 0x08]


@pytest.mark.parametrize("seed", range(5))
def test_block_sparse_values_expand_to_the_dense_matrix(seed):
    random = np.random.default_rng(seed)
    present = random.random((6, 3)) < 0.5
    blocks = random.normal(size=(6, 3, 4)) * present[..., None]
    compressed = (np.append(0, np.cumsum(present.sum(axis=1))), np.nonzero(present)[1])
    dense = packing.densify(blocks[present].reshape(-1), (6, 12), [0, 1, 2], [1], [6, compressed, 4])
    assert np.array_equal(dense, blocks.reshape(6, 12))
