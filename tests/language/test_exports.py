"""Every form of export is read, fitted, compared and tuned on text."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from tests.builder import Net, load
from tests.language.decoders import log_softmax
from tests.language.exports import Export, files_in, kl_of, text_of

TEXT = text_of(20, 40)
FOUR_BITS = {"scheme": "dynamic", "weight_bits": 4, "jobs": 1}
FORMS = {
    "embedder": Export(embedder="separate"),
    "per layer": Export(embedder="single", per_layer=True),
    "gpu": Export(gpu=True),
    "split": Export(embedder="separate", split=True),
    "ring": Export(ring=24),
    "conv": Export(state="conv"),
    "recurrent": Export(state="recurrent"),
    "delta": Export(state="delta", lengths=(20,)),
    "half": Export(half=True),
    "several": Export(lengths=(24, 40)),
    "dynamic": Export(lengths=(-1,)),
    "gemma": Export(sandwich=True),
}


def bundle_of(export, folder):
    """A sliding window's size and the pad token are known only from the metadata."""
    return export.litertlm(folder).read_bytes() if export.ring or export.state == "conv" else export.task()


def perplexity(export, rows):
    """`rows` are texts, each with the positions at which the next token is judged."""
    surprises = [-log_softmax(export.logits(tokens))[places, tokens[places + 1]] for tokens, places in rows]
    return np.exp(np.concatenate(surprises).mean())


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_driven_as_its_runtime_drives_it(name, tmp_path):
    """The prefill takes 12 tokens at a time, so it is padded, and the long window goes round a ring buffer."""
    export = FORMS[name]
    context = 1024 if name == "dynamic" else max(export.lengths)
    text = text_of(8, 16)
    bundle = bundle_of(export, tmp_path)
    comparison = quantkit.compare(bundle, bundle, text, jobs=1)
    rows = []
    for number, tokens in enumerate(text, start=1):
        if number % 4:
            rows.append((tokens, np.arange(8, 15)))
        else:
            before = np.resize([row for row in text[number % 8 :] if (row != tokens).any()], context - 16)
            rows.append((np.concatenate([before, tokens]), np.arange(context - 9, context - 1)))
    assert comparison.float_perplexity == pytest.approx(perplexity(export, rows), rel=2e-3)
    assert (comparison.kl, comparison.long_kl, comparison.long_tokens) == (0, 0, context)


@pytest.mark.parametrize("copies", [1, 4])
def test_a_long_window_never_shows_the_judged_tokens_beforehand(copies):
    export = Export()
    tokens = text_of(1, 16)[0]
    comparison = quantkit.compare(export.task(), export.task(), np.tile(tokens, (copies, 1)), jobs=1)
    short = (tokens, np.arange(8, 15))
    long = (np.concatenate([np.tile(tokens[:8], 3), tokens]), np.arange(31, 39))
    rows = [*[short] * (copies - 1), long]
    assert comparison.float_perplexity == pytest.approx(perplexity(export, rows), rel=2e-3)


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_rotated_and_fitted(name, tmp_path):
    export = FORMS[name]
    bundle = bundle_of(export, tmp_path)
    result = quantkit.quantize(bundle, TEXT, **FOUR_BITS)
    assert [step.kept for step in result.steps] == [True]
    assert [part.what for part in result.steps[0].skipped] == ["the stream"] * export.sandwich
    if name == "delta":  # Only LiteRT-LM runs its file.
        assert result.steps[0].gain_db > 1 and any("custom ops" in warning for warning in result.warnings)
        assert sum(op.custom_code == "gated_delta_update" for op in load(files_in(result.to_bytes())[0]).ops()) == 2
        return
    divergence = kl_of(export, result.to_bytes())
    assert divergence < 0.8 * kl_of(export, quantkit.quantize(bundle, **FOUR_BITS).to_bytes())
    # Both figures come from a few short windows, and not from the same ones.
    assert divergence / 4 < result.comparison.kl < 4 * divergence


def test_each_part_is_a_member_with_its_own_file_and_signatures():
    export = FORMS["split"]
    result = quantkit.quantize(export.task(), TEXT, effort="fast", **FOUR_BITS)
    assert list(result.members) == ["TF_LITE_PREFILL_DECODE", "TF_LITE_EMBEDDER", "TF_LITE_AUX"]
    files = files_in(result.to_bytes())
    assert [member.to_bytes() for member in result.members.values()] == files
    assert result.comparison.quantized_bytes == sum(map(len, files))
    for before, after in zip(export.models().values(), files, strict=True):
        assert [one.name for one in load(before).signatures] == [one.name for one in load(after).signatures]
    assert {op.weight_bits for op in result.members["TF_LITE_EMBEDDER"].ops if op.type == "EMBEDDING_LOOKUP"} == {4}


def test_embeddings_stay_as_they_are_if_another_model_writes_them_too():
    export = FORMS["embedder"]
    net = Net()
    bundle = export.task(VISION_ADAPTER=net.build(net.dense(net.input([1, 8]), 64)))
    result = quantkit.quantize(bundle, TEXT, **FOUR_BITS)
    assert result.steps[0].kept and not result.steps[0].skipped
    _, nearest, _ = files_in(quantkit.quantize(bundle, **FOUR_BITS).to_bytes())
    assert files_in(result.to_bytes())[1] == nearest
    assert kl_of(export, result.to_bytes()) < 1.5 * result.comparison.kl


@pytest.mark.slow
def test_a_search_raises_the_weights_of_a_bundle_of_several_parts():
    export = FORMS["split"]
    smallest = quantkit.quantize(export.task(), TEXT, **FOUR_BITS)
    room = smallest.size_bytes + 70_000
    tuned = quantkit.tune(export.task(), TEXT, max_size=room, **FOUR_BITS)
    assert tuned.met and tuned.raised and tuned.model.size_bytes <= room
    assert kl_of(export, tuned.to_bytes()) < 0.7 * kl_of(export, smallest.to_bytes())


def test_a_search_leaves_an_integer_cache_as_it_is():
    export = FORMS["gpu"]
    tuned = quantkit.tune(export.task(), TEXT, max_kl=0.02, cache="int8", effort="fast", **FOUR_BITS)
    assert tuned.raised and tuned.model.cache.dtype == "int8"


@pytest.mark.parametrize(("name", "scheme", "bits"), [("gemma", "dynamic", 2), ("split", "int16", 4)])
@pytest.mark.slow
def test_the_layers_of_a_rotated_model_are_compared_in_its_own_basis(name, scheme, bits):
    bundle = FORMS[name].task()
    recipe = quantkit.Recipe(scheme=scheme, seed=5, rules=[quantkit.Rule(name="down1", weight_bits=bits)])
    result = quantkit.quantize(bundle, TEXT, recipe=recipe, jobs=1)
    assert result.steps[0].kept

    def compared(seed):
        return quantkit.compare(bundle, result.to_bytes(), TEXT, samples=2, layers=True, seed=seed, jobs=1)

    worst, second, *_ = compared(5).diagnosis.sensitivities
    assert (worst.name, worst.cause) == ("down1", "few bits") and 10 < worst.sqnr_db < second.sqnr_db - 3
    assert any("rotation of them with this seed" in warning for warning in compared(0).warnings)


def test_a_decoder_without_its_embedder_asks_for_it():
    with pytest.raises(QuantkitError, match=r"takes embeddings.*whole bundle"):
        quantkit.quantize(FORMS["embedder"].task(), TEXT, member="TF_LITE_PREFILL_DECODE", **FOUR_BITS)


def test_parts_that_disagree_on_a_type_are_named():
    export = FORMS["split"]
    static = files_in(quantkit.quantize(export.task(), TEXT, scheme="int16", effort="fast", jobs=1).to_bytes())
    with pytest.raises(QuantkitError, match=r"disagree on \w+: it is float32 in one and int16 in another"):
        quantkit.compare(export.task(), export.task(PREFILL_DECODE=static[0]), TEXT, jobs=1)
