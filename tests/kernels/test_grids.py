import numpy as np
import pytest

from quantkit.kernels.grids import grid_scales
from quantkit.kernels.symmetric import levels


def on_grid(bits, blocks, highest=None):
    random = np.random.default_rng(bits)
    low, high = (-highest, highest) if highest else levels(bits)
    steps = random.integers(low, high + 1, (70, blocks, 64 // blocks))
    return np.float32(steps * random.uniform(0.01, 1, (70, blocks, 1))).reshape(70, 64)


@pytest.mark.parametrize(
    ("bits", "blocks", "highest"), [(8, 1, None), (4, 1, None), (4, 2, None), (4, 4, 5), (8, 1, 1)]
)
def test_weights_on_a_grid_are_whole_multiples_of_the_scales_found(bits, blocks, highest):
    rows = on_grid(bits, blocks, highest)
    multiples = rows.reshape(70, blocks, -1) / grid_scales(rows, blocks, levels(bits))[:, :, None]
    np.testing.assert_allclose(multiples, np.clip(np.rint(multiples), *levels(bits)), atol=1e-4)


def test_a_grid_is_found_through_the_rounding_of_bfloat16():
    rows = on_grid(4, 2)
    coarse = ((rows.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    np.testing.assert_allclose(grid_scales(coarse, 2, levels(4)), grid_scales(rows, 2, levels(4)), rtol=2**-8)


def test_other_weights_and_grids_that_the_form_cannot_hold_give_none():
    rows = on_grid(4, 2)
    assert grid_scales(rows, 1, levels(4)) is None
    assert grid_scales(on_grid(8, 1), 1, levels(4)) is None
    rows[-1, -1] += 0.3 * np.abs(rows[-1, 32:]).max() / 8
    assert grid_scales(rows, 2, levels(4)) is None
