import numpy as np
import pytest

from quantkit.kernels import gptq
from quantkit.kernels.balancing import ActivationNoise, WeightNoise, balance
from quantkit.kernels.gptq import damped_cholesky, gptq_round
from quantkit.kernels.triangular import cholesky_solve, transposed


def correlated(seed, groups, width):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(groups, 4 * width, 3)) @ random.normal(size=(groups, 3, width))
    return inputs + 0.1 * random.normal(size=inputs.shape), random.normal(size=(groups, width, 5))


@pytest.mark.parametrize(("groups", "width"), [(1, 1), (7, 9), (30, 9), (2, 128), (1, 300)])
def test_the_factored_solve_agrees_with_numpy(groups, width):
    inputs, right = correlated(0, groups, width)
    factor = damped_cholesky(transposed(inputs) @ inputs, 0.01)
    assert np.allclose(cholesky_solve(factor, right), np.linalg.solve(factor @ transposed(factor), right))


@pytest.mark.parametrize("spread", [0, 3])
def test_a_factor_in_float32_loses_far_less_than_the_damping_adds(spread):
    """The inputs are nearly of rank 3, and their sizes differ by so many powers of ten."""
    inputs = (correlated(0, 1, 300)[0] * np.logspace(0, spread, 300)).astype(np.float32)
    hessian = transposed(inputs) @ inputs
    added = 0.002 * np.trace(hessian[0]) / 300
    factor = damped_cholesky(hessian, 0.002)[0]
    assert factor.dtype == np.float32 and not np.triu(factor, 1).any()
    assert np.linalg.norm(factor.astype(np.float64) @ factor.T - hessian[0] - added * np.eye(300), 2) < 0.02 * added


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("groups", "width"), [(7, 25), (1, 300)])
def test_compensation_beats_nearest_rounding_on_correlated_inputs(seed, groups, width):
    inputs, weights = correlated(seed, groups, width)
    steps = np.full(weights.shape, 0.5)
    stored = gptq_round(weights, steps, damped_cholesky(transposed(inputs) @ inputs, 0.001), (-8, 7))
    assert np.array_equal(stored, np.clip(np.rint(stored), -8, 7))
    ours, nearest = (np.square(inputs @ (each * steps - weights)).sum() for each in (stored, np.rint(weights / steps)))
    assert ours < 0.3 * nearest


def test_with_independent_inputs_it_is_nearest_rounding():
    weights = np.random.default_rng(0).normal(size=(1, 200, 3))
    stored = gptq_round(weights, np.full(weights.shape, 0.1), np.eye(200)[None], (-127, 127))
    assert np.array_equal(stored, np.rint(weights / 0.1))


def test_silent_inputs_still_factor():
    assert np.isfinite(damped_cholesky(np.zeros((2, 4, 4), np.float32), 0.01)).all()


def test_balancing_evens_out_channels_unless_the_next_weights_would_pay():
    reach, numbers, limits = np.array([1.0, 0.1, 0.01]), np.arange(3), (np.full(3, 1e-3), np.full(3, 1e3))
    noise = ActivationNoise(numbers, reach, np.zeros(3), np.ones(3))
    alone = reach * balance([noise], *limits)
    assert alone.max() / alone.min() < 3
    costly = reach * balance([noise, WeightNoise(numbers, np.ones((4, 3)), reach**2, np.full(4, 1e4))], *limits)
    assert costly.max() / costly.min() > 10


@pytest.mark.parametrize("groups", [1, 4, 16, 64])
def test_the_hessians_of_many_groups_take_little_more_memory_than_the_widest_single_one(groups, monkeypatch):
    monkeypatch.setattr(gptq, "WIDEST_HESSIAN", 96)
    parts = gptq.hessian_parts(np.ones((groups, 4, 96), np.float32))
    assert sum(part.shape[1] for part in parts) == 96 and sum(part.size for part in parts) <= 3 * 96**2
