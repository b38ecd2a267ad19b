"""The rules that algorithms make for one model keep its function, and record what they replaced."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.algorithms.equalization.gate_layers import add_gate_layers
from quantkit.algorithms.equalization.stream_layers import add_stream_layers, fuse_channel_arithmetic
from quantkit.algorithms.rotation.folding import rotate
from quantkit.formats.exporter import model_bytes
from quantkit.graph.model import Model
from quantkit.kernels.affine import Range
from quantkit.ops.versions import stamp_versions
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from tests.algorithms.test_gates_and_norms import GATES
from tests.builder import load, run, sqnr
from tests.graph.rule_cases import Case
from tests.graph.test_rules import FLOAT_TOLERANCE
from tests.language.decoders import Tiny, logits, token_ids


def check(case, output, rewrite):
    """`rewrite` gets the subgraph and the keys of its ops."""
    model = Model([case.graph(output)])
    (expected,) = run(model_bytes(model), *case.samples)
    before = list(model.ops())
    rewrite(model.subgraphs[0], {op.key for op in before})
    made = [op for op in model.ops() if op not in before]
    assert any(op.kind == "DEPTHWISE_CONV_2D" for op in made)
    assert all(any(old.identities[0] in op.formerly for old in before) for op in made)
    stamp_versions(model)
    (actual,) = run(model_bytes(model), *case.samples)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=5 * FLOAT_TOLERANCE)


@given(st.data(), st.sampled_from(list(GATES)))
def test_a_gate_that_gets_a_layer(data, gate):
    case = Case(data)
    x = case.conv(case.values(case.image()), case.size(2)) if case.pick(True, False) else None
    x = x or case.dense(case.values((1, case.size())), case.size(2))
    check(case, GATES[gate](case, x), add_gate_layers)


@given(st.data())
def test_channel_arithmetic_that_becomes_a_layer(data):
    case = Case(data)
    shape = (*case.shape(1, 3), case.size(2))
    y = case("MUL", case.values(shape), case.normal(shape[-1]), fusedActivationFunction=case.clamp())
    if case.pick(True, False):
        y = case("ADD", y, case.normal(shape[-1]), fusedActivationFunction=case.clamp())
    check(case, y, fuse_channel_arithmetic)


@given(st.data())
def test_a_residual_stream_that_gets_layers(data):
    case = Case(data)
    width = case.size(2)
    stream = case.values((1, width))
    ranges = {}
    for _ in range(case.size(1, 3)):
        stream = case("ADD", stream, case.dense(stream, width))
        ranges[stream.key] = Range(0, case.pick(1, 10))
    check(case, stream, lambda subgraph, keys: add_stream_layers(subgraph, [stream], ranges))


@settings(max_examples=6)
@given(seed=st.integers(0, 99), bias=st.booleans(), norm=st.sampled_from([Tiny.norm, "layer"]))
def test_a_tied_head_that_gets_the_last_norms_gain(seed, bias, norm, tmp_path_factory):
    content = Tiny(blocks=1, bias=bias, norm=norm).build()
    rotated = rotate(prepare(load(content), Recipe(scheme="dynamic")), seed, tmp_path_factory.mktemp("r") / "weights")
    (gain,) = (op for op in rotated.model.ops() if op.key in rotated.added)
    assert "logits" in {name for _, name, _ in gain.formerly}
    stamp_versions(rotated.model)
    assert sqnr(logits(content, token_ids(16)), logits(model_bytes(rotated.model), token_ids(16))) > 90
