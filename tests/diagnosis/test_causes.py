import tomllib

import pytest

import quantkit
from tests.builder import worst_sqnr
from tests.diagnosis import planted

CASES = [
    (planted.uneven_channels, "uneven channels", "activations", {}),
    (planted.outliers, "outliers", "activations", {}),
    (planted.shared_scale, "shared scale", "activations", {}),
    (planted.weight_outliers, "outliers", "weights", {}),
    (planted.uneven_weights, "uneven channels", "weights", {"per_tensor": True}),
]


def rules_in(remedy):
    line = remedy[remedy.index("rules = [") : remedy.rindex("]") + 1]
    return tuple(quantkit.Rule(**rule) for rule in tomllib.loads(line)["rules"])


@pytest.mark.parametrize(("fault", "cause", "part", "options"), CASES)
@pytest.mark.parametrize(("at", "seed"), [(3, 0), pytest.param(16, 1, marks=pytest.mark.slow)])
def test_a_planted_fault_ranks_first_with_its_cause_and_a_remedy_that_works(fault, cause, part, options, at, seed):
    model, data, fresh = planted.chain(fault, at, seed), planted.samples(), planted.samples(seed=2)
    quantized = quantkit.quantize(model, data, effort="fast", **options)
    worst, second = quantkit.compare(model, quantized, fresh, layers=True).diagnosis.sensitivities[:2]
    assert (worst.name, worst.cause) == ("planted", cause)
    assert worst.sqnr_db < second.sqnr_db - 10
    assert getattr(worst, f"{part}_sqnr_db") == pytest.approx(worst.sqnr_db, abs=1)

    mended = quantkit.quantize(
        model, data, effort="fast", recipe=quantkit.Recipe(rules=rules_in(worst.remedy)), **options
    )
    assert worst_sqnr(model, mended.to_bytes(), fresh) > worst_sqnr(model, quantized.to_bytes(), fresh) + 8


def test_a_range_from_too_few_samples_is_named():
    model, few = planted.chain(planted.rare_direction), planted.samples(16)
    few[..., -1] *= 0.1
    quantized = quantkit.quantize(model, few, effort="fast")
    worst = quantkit.compare(model, quantized, planted.samples(seed=2), layers=True).diagnosis.sensitivities[0]
    assert (worst.name, worst.cause) == ("planted", "too few samples")
    assert "`samples=0`" in worst.remedy


def test_a_healthy_model_has_no_fault_to_name():
    model = planted.chain()
    quantized = quantkit.quantize(model, planted.samples(256), effort="fast")
    ranked = quantkit.compare(model, quantized, planted.samples(seed=2), layers=True).diagnosis.sensitivities
    assert len(ranked) == planted.DEPTH + 1
    assert {group.cause for group in ranked} == {"few bits", ""}
