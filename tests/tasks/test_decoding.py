"""The verbs on a decoder, measured by a driver that shares no code with them."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Recipe, Rule
from quantkit.formats.exporter import model_bytes
from tests.builder import kinds, load
from tests.language.decoders import Tiny, kl, log_softmax, logits, token_ids

FOUR_BITS = {"scheme": "dynamic", "weight_bits": 4, "jobs": 1}
TEXT = token_ids(24, 48)
OTHER_TEXT = token_ids(4, 48, seed=2)


def plain(tiny, **options):
    return quantkit.quantize(tiny.build(), **FOUR_BITS | options)


def fitted(tiny, **options):
    return quantkit.quantize(tiny.build(), TEXT, **FOUR_BITS | options)


def narrow_buffers(content):
    tensors = (tensor for subgraph in load(content).subgraphs for tensor in subgraph.tensors())
    return {tensor.values.ctypes.data for tensor in tensors if tensor.dtype == "int4"}


@pytest.mark.parametrize(
    ("tiny", "block_size"),
    [(Tiny(), 32), (Tiny(mask="float32", tied=False), None), (Tiny(norm="layer", bias=True), 32)],
)
def test_text_lowers_the_divergence_and_stores_each_weight_once(tiny, block_size):
    result = fitted(tiny, block_size=block_size)
    content = result.to_bytes()
    assert [(step.name, step.kept, step.skipped) for step in result.steps] == [
        ("rotation and compensated rounding", True, ())
    ]
    divergence = kl(tiny.build(), content, OTHER_TEXT)
    # In so small a model most of the error comes through the lookup, and a tied table is fitted for the head.
    share = 0.85 if tiny.tied else 0.5
    assert divergence < share * kl(tiny.build(), plain(tiny, block_size=block_size).to_bytes(), OTHER_TEXT)
    # Both figures come from a few short windows, and not from the same ones.
    assert divergence / 3 < result.comparison.kl < 3 * divergence
    assert len(narrow_buffers(content)) == 5 * tiny.blocks + (1 if tiny.tied else 2)
    assert [signature.name for signature in load(content).signatures] == ["prefill_8", "decode"]
    assert kinds(content).count("STABLEHLO_COMPOSITE") == kinds(tiny.build()).count("STABLEHLO_COMPOSITE")


def test_a_stream_that_cannot_be_rotated_says_why_and_the_rest_is_still_turned():
    result = fitted(Tiny(norm="sandwich"))
    (step,) = result.steps
    assert step.kept and step.gain_db > 2
    assert "left out the stream, since" in step.outcome and "gain cannot be folded" in step.outcome


def test_at_8_bits_a_model_is_rotated_with_no_text():
    tiny = Tiny(tied=False)
    result = plain(tiny, weight_bits=8)
    assert [(step.name, step.kept) for step in result.steps] == [("rotation", True)]
    assert result.comparison is None and "NOT CHECKED" in result.warnings[0]
    nearest = plain(tiny, weight_bits=8, effort="fast")
    assert kl(tiny.build(), result.to_bytes(), OTHER_TEXT) < 0.8 * kl(tiny.build(), nearest.to_bytes(), OTHER_TEXT)


def test_the_bytes_do_not_depend_on_the_workers():
    assert fitted(Tiny(), jobs=2).to_bytes() == fitted(Tiny()).to_bytes()


def test_a_float_model_that_is_at_chance_on_the_text_is_named():
    """Random ids are what a wrong tokenizer gives. The model's own greedy text is the opposite."""
    model = Tiny().build()
    own = token_ids(1, 48)
    for place in range(24, 48):
        own[0, place] = logits(model, own[0, :place], prefill=False)[-1].argmax()
    for text, is_named in ((OTHER_TEXT, True), (own, False)):
        warnings = quantkit.compare(model, model, text).warnings
        assert any("FLOAT model is near chance" in warning for warning in warnings) == is_named


def test_at_the_best_effort_the_model_writes_its_own_text():
    tiny = Tiny(tied=False)
    model = tiny.build()
    result = plain(tiny, effort="best")
    assert "text that the float model wrote" in result.warnings[0]
    assert kl(model, result.to_bytes(), OTHER_TEXT) < 0.6 * kl(model, plain(tiny).to_bytes(), OTHER_TEXT)


@pytest.mark.parametrize("tiny", [Tiny(), Tiny(mask="bool", prefill=32)])
def test_compare_gives_the_figures_of_the_next_token(tiny):
    text = token_ids(8, 48)
    contents = tiny.build(), plain(tiny).to_bytes()
    comparison = quantkit.compare(*contents, text, jobs=1)
    p, q = (np.concatenate([log_softmax(logits(one, row, prefill=False))[24:47] for row in text]) for one in contents)
    following = np.arange(len(p)), text[:, 25:].reshape(-1)
    assert comparison.tokens == len(p)
    assert comparison.kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=1).mean(), rel=0.02)
    assert comparison.float_perplexity == pytest.approx(np.exp(-p[following].mean()), rel=1e-4)
    assert comparison.quantized_perplexity == pytest.approx(np.exp(-q[following].mean()), rel=0.01)
    assert comparison.top1_agreement == pytest.approx(100 * (p.argmax(axis=1) == q.argmax(axis=1)).mean(), abs=2)
    assert comparison.kl_p99 == pytest.approx(np.percentile((np.exp(p) * (p - q)).sum(axis=1), 99), rel=0.1)
    assert [output.name for output in comparison.outputs] == ["logits"]


def test_compare_counts_how_long_the_two_models_own_answers_stay_the_same():
    text = token_ids(2, 48)
    contents = Tiny().build(), plain(Tiny()).to_bytes()

    def answer(content, tokens):
        for _ in range(32):
            tokens = [*tokens, logits(content, tokens, prefill=False)[-1].argmax()]
        return np.array(tokens[16:])

    comparison = quantkit.compare(*contents, text, samples=1, jobs=1)
    # So short a text is cut into windows of 16 tokens, and one of those is taken.
    same = [np.argmin([*np.equal(*(answer(one, row) for one in contents)), False]) for row in text.reshape(-1, 16)]
    assert comparison.answer_tokens == 32 and comparison.same_tokens in same and min(same) < 32


def test_compare_finds_the_layer_that_was_narrowed():
    rules = [Rule(name="down1", weight_bits=2)]
    result = quantkit.quantize(Tiny().build(), recipe=Recipe(scheme="dynamic", rules=rules))
    diagnosis = quantkit.compare(Tiny().build(), result, OTHER_TEXT, layers=True, jobs=1).diagnosis
    assert diagnosis.sensitivities[0].name == "down1"


@pytest.mark.parametrize("data", [None, TEXT])
def test_static_8_bit_activations_are_refused_with_the_scheme_to_use(data):
    with pytest.raises(QuantkitError, match=r'decoder.*`scheme="dynamic"`'):
        quantkit.quantize(Tiny().build(), data, jobs=1)


def test_a_rule_that_unties_the_table_says_what_that_costs():
    tied = plain(Tiny(), recipe=Recipe(rules=[Rule(name=name, weight_bits=8) for name in ("table", "logits")]))
    untied = plain(Tiny(), recipe=Recipe(rules=[Rule(name="table", weight_bits=8)]))
    assert not any("share" in warning for warning in tied.warnings)
    assert any(f"add {Tiny.vocabulary * Tiny.width // 2:,} bytes" in warning for warning in untied.warnings)
    assert untied.size_bytes - tied.size_bytes == pytest.approx(Tiny.vocabulary * Tiny.width // 2, abs=200)


def with_dynamic_caches():
    """As exporters store them: with a length of 1."""
    model = load(Tiny(blocks=1, context=1, mask="float32", composites=False).build())
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.inputs):
        if tensor.is_float:
            axis = 3 if tensor.name == "mask" else 1
            tensor.shape_signature = (*tensor.shape[:axis], -1, *tensor.shape[axis + 1 :])
    return model_bytes(model)


def test_caches_of_dynamic_length_are_quantized_with_no_samples():
    result = quantkit.quantize(with_dynamic_caches(), scheme="dynamic", weight_bits=4)
    assert result.deployment.kernel_sets == ("xnnpack", "builtin")
    assert {op.weight_bits for op in result.ops if op.type == "FULLY_CONNECTED"} == {4}


def test_caches_too_short_for_a_window_get_a_message():
    with pytest.raises(quantkit.QuantkitError, match="hold only 8 token"):
        quantkit.quantize(Tiny(blocks=1, context=8, prefill=4).build(), token_ids(8, 48), scheme="dynamic")
