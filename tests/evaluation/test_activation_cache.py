import numpy as np
import pytest

from quantkit.evaluation.activation_cache import ActivationCache, Pick
from quantkit.runtime.runner import Runner
from tests.builder import Net, normal, run
from tests.stages import calibrated


@pytest.mark.parametrize("lengths", [[4] * 30, [3, 9, 6] * 10])
def test_picks_are_the_models_own_values_whatever_the_samples_shapes(lengths):
    net = Net()
    content = net.build(net.dense(net("TANH", net.dense(net.input([1, -1, 4]), 5)), 3))
    values = [normal(1, length, 4, seed=seed) for seed, length in enumerate(lengths)]
    with Runner(jobs=2) as runner:
        start = calibrated(content, values, runner)
        main, samples = start.model.subgraphs[0], start.samples.kept
        cache = ActivationCache(main, runner, samples, shard_samples=4)

        def last_row_and_padding(shapes):
            ports = (main.inputs[0], main.outputs[0])
            return [Pick(t, t.shape[-1], [np.array([[shape[1] - 1, -1]]) for shape in shapes(t)]) for t in ports]

        read, written = cache.pick_through(main.ops[-1], last_row_and_padding)
        inputs = [sample.calls[0].inputs[0] for sample in samples]
    assert np.array_equal(read[:, 0], [value[0, -1] for value in inputs])
    expected = [run(content, value[None], resize=True)[0][0, 0, -1] for value in inputs]
    assert np.allclose(written[:, 0], expected, atol=1e-5) and not written[:, 1].any()
