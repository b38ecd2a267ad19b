import numpy as np
import pytest

from quantkit.kernels.intervals import can_tell, share_bounds, sum_bounds

TAILS = {
    "light": (lambda random, shape: random.chisquare(20, shape) / 20, 1.0),
    "exponential": (lambda random, shape: random.exponential(size=shape), 1.0),
    "log-normal": (lambda random, shape: random.lognormal(0, 2, shape), np.exp(2)),
    "one sample in twenty": (lambda random, shape: 0.01 + (random.random(shape) < 0.05), 0.06),
}


@pytest.mark.parametrize("tail", TAILS)
def test_the_true_mean_is_under_the_upper_end_nine_times_in_ten(tail):
    draw, mean = TAILS[tail]
    losses = draw(np.random.default_rng(0), (50, 2000))
    least, most = sum_bounds(losses, np.ones_like(losses))
    assert np.mean(most / 50 >= mean) >= 0.9
    assert np.mean(least / 50 <= mean) >= 0.95


def test_a_light_tail_gets_a_narrow_interval():
    losses = TAILS["light"][0](np.random.default_rng(0), (50, 200))
    _, most = sum_bounds(losses, np.ones_like(losses))
    assert np.median(10 * np.log10(most / losses.sum(axis=0))) < 1.5


def test_a_loss_in_proportion_to_its_weight_has_no_spread():
    weights = np.geomspace(1, 1000, 40)[:, None]
    assert np.ravel(sum_bounds(0.01 * weights, weights)) == pytest.approx([0.01 * weights.sum()] * 2)


def test_a_heavy_tail_takes_more_samples():
    losses = np.ones((30, 2))
    losses[0, 1] = 100
    assert can_tell(losses, np.array([30, 30])).tolist() == [True, False]
    assert can_tell(losses, np.array([19, 40])).tolist() == [False, True]


def test_wilsons_interval():
    assert share_bounds(90, 50) == pytest.approx((78.64, 95.65), abs=0.01)
    assert share_bounds(100, 20) == pytest.approx((83.89, 100), abs=0.01)
