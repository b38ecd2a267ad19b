"""Every rewrite rule keeps the function, on the real runtime, and records what it replaced."""

import importlib
import pkgutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantkit import algorithms, graph, passes, rewrite, targets
from quantkit.formats.exporter import model_bytes
from quantkit.graph.constants import real_values
from quantkit.graph.model import Model
from quantkit.graph.rewriting import RewriteRule, apply_rules
from quantkit.graph.structure import check_structure
from quantkit.kernels.affine import Range, covering
from quantkit.ops.table import TABLE
from quantkit.ops.versions import stamp_versions
from quantkit.rewrite.casts import retype
from tests.builder import run
from tests.graph import canonical_cases  # noqa: F401
from tests.graph.rule_cases import FLOAT_CASES, INTEGER_CASES, Case

# GELU's product is within 0.00015 of it, times the input. Every other rule differs only by float32's rounding.
FLOAT_TOLERANCE = 1e-3
# The int16 kernels' multipliers have 16 bits, which is worth a whole step at the end of the range.
HEADROOM = {"int8": 1.1, "int16": 4}


def all_rules():
    packages = (algorithms, graph, passes, rewrite, targets)
    names = [entry.name for each in packages for entry in pkgutil.walk_packages(each.__path__, f"{each.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value.function: value for value in values if isinstance(value, RewriteRule)}.values()


RULES = {rule.name: rule for rule in all_rules()}


def rewritten(model, name):
    """The bytes after the rule, which must fire and leave a sound graph."""
    before = list(model.ops())
    assert apply_rules(model, [RULES[name]])
    check_structure(model)
    after = list(model.ops())
    replaced = [op for op in before if op not in after]
    for new in (op for op in after if op not in before):
        assert any(set(old.identities) <= set(new.formerly) for old in replaced)
    assert any(new.key.startswith(old.key) for old in replaced for new in after) or set(after) <= set(before)
    assert len({op.key for op in after}) == len(after)
    stamp_versions(model)
    return model_bytes(model)


def in_float(model):
    """The function that a quantized model stands for."""
    twin = model.copy()
    for tensor in twin.subgraphs[0].tensors():
        if tensor.quantization and not tensor.dtype.startswith("float"):
            tensor.data = None if tensor.data is None else real_values(tensor)
            retype(tensor, None)
    for op in twin.ops():
        if op.kind == "DEQUANTIZE":
            op.output.make_constant(op.input(0).values)
    twin.subgraphs[0].ops = [op for op in twin.subgraphs[0].ops if op.kind != "DEQUANTIZE"]
    return twin


def test_every_rule_has_a_name_of_its_own_and_a_strategy():
    assert len(RULES) == len(all_rules())
    # No runtime runs a FUNCTION to compare with. tests/passes/test_activations.py runs both of its forms.
    # Nor does LiteRT run the delta rule, which tests/language/test_exports.py holds against numpy. The op table's
    # tests run the composite, whose rule changes only its decomposition. Only a table that a head shares has a
    # scale for each row, which tests/tasks/test_transcribing.py runs.
    tested_elsewhere = {"write_function", "delta_rule", "casts_around_decomposition", "scaled_rows"}
    assert set(RULES) == {*FLOAT_CASES, *INTEGER_CASES, *tested_elsewhere}


@pytest.mark.parametrize("name", FLOAT_CASES)
@given(data=st.data())
def test_a_float_rule_keeps_the_function(name, data):
    case = Case(data)
    model = Model([case.graph(FLOAT_CASES[name](case))])
    (expected,) = run(model_bytes(model), *case.samples)
    content = rewritten(model, name)
    for xnnpack in (True, False):
        (actual,) = run(content, *case.samples, xnnpack=xnnpack)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=FLOAT_TOLERANCE)


@pytest.mark.parametrize("name", INTEGER_CASES)
@given(data=st.data())
def test_an_integer_rule_keeps_the_function_within_a_step(name, data):
    """The reference is exact, since some of these rules exist because the op's own kernel is wrong or missing."""
    case = Case(data)
    output = INTEGER_CASES[name](case)
    model = Model([case.graph(output)])
    (expected,) = run(model_bytes(in_float(model)), *case.samples)
    if output.is_float and case.dtype != "float32":
        peak = HEADROOM[case.dtype] * max(np.abs(expected).max(), 1)
        last = case.ops[-1]
        retype(output, last.input(0).affine if TABLE[last.kind].tied else covering(Range(-peak, peak), case.dtype))
    step = output.affine.scale if output.affine else FLOAT_TOLERANCE
    content = rewritten(model, name)
    for xnnpack in (True, False):
        (actual,) = run(content, *case.samples, xnnpack=xnnpack)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=0, atol=step)
