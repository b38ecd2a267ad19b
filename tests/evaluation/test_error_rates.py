"""Word and character error rates, and models that score characters for each frame."""

import json

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Samples
from quantkit.evaluation.metrics.transcripts import errors_in
from tests.builder import Net, permute

pytest.importorskip("jiwer")
LETTERS = list("|abct")
FRAMES = 16


@pytest.mark.parametrize(
    ("truth", "text", "words", "characters"),
    [
        ("Hello, World!", "hello world", (0, 2), (0, 11)),
        ("It\N{RIGHT SINGLE QUOTATION MARK}s well-known", "it's well known.", (0, 3), (0, 14)),
        ("cafe\N{COMBINING ACUTE ACCENT}", "CAF\N{LATIN CAPITAL LETTER E WITH ACUTE}", (0, 1), (0, 4)),
        ("a b c d", "a x c d e", (2, 4), (3, 7)),
        ("a b", "", (2, 2), (3, 3)),
        ("...", "a b", (2, 0), (3, 0)),
    ],
)
def test_errors_are_counted_on_normalized_text(truth, text, words, characters):
    assert (errors_in(truth, text, "wer"), errors_in(truth, text, "cer")) == (words, characters)


def recognizer(symbols, confuses=None, classes_first=False):
    """Its input is one-hot frames. It may take one letter for another."""
    net = Net()
    weights = 8 * np.eye(len(symbols), dtype=np.float32)
    if confuses:
        weights[symbols.index(confuses[1]), symbols.index(confuses[0])] = 12
    logits = net.dense(net.input([1, FRAMES, len(symbols)]), weights=weights)
    return net.build(permute(net, logits, 0, 2, 1) if classes_first else logits)


def frames_of(symbols, blank, *spellings):
    """In a spelling, _ is the blank."""
    ids = [[symbols.index(blank if mark == "_" else mark) for mark in one.ljust(FRAMES, "_")] for one in spellings]
    return np.eye(len(symbols), dtype=np.float32)[ids]


@pytest.mark.parametrize(
    ("symbols", "listed", "classes_first"),
    [
        (["<pad>", *LETTERS], ["<pad>", *LETTERS], False),
        (["-", *LETTERS], ["-", *LETTERS], True),
        (["blank", *LETTERS], LETTERS, False),
        ([*LETTERS, "blank"], LETTERS, False),
    ],
    ids=["special", "dash", "unlisted first", "unlisted last"],
)
def test_frames_are_decoded_greedily_wherever_the_blank_is(symbols, listed, classes_first):
    (blank,) = set(symbols) - set(LETTERS)
    frames = frames_of(symbols, blank, "cc_aat||b_aa_a", "_a|ccab")
    models = [recognizer(symbols, confuses, classes_first) for confuses in (None, "tb")]
    labelled = Samples(frames, labels=["Cat, baa!", "a cat"], class_names=listed)
    comparison = quantkit.compare(*models, labelled, metric=["wer", "cer"], jobs=1)
    wer, cer = comparison.metrics
    assert (wer.float_value, wer.quantized_value, wer.higher_is_better) == (25, 50, False)
    assert (cer.float_value, cer.quantized_value) == pytest.approx((100 / 12, 200 / 12))
    (changed,) = comparison.changed_transcripts
    assert (changed.float_text, changed.quantized_text, changed.changed_words) == ("cat baa", "cab baa", 1)


SYMBOLS = ["<pad>", *LETTERS]
SPOKEN = frames_of(SYMBOLS, "<pad>", *["cat|bat", "a|cab"] * 15)


@pytest.fixture
def vocabulary(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(SYMBOLS)}))
    return tmp_path


@pytest.mark.parametrize("metric", [None, "wer"])
def test_a_tokenizer_that_cannot_spell_is_not_passed_over(tmp_path, metric):
    (tmp_path / "vocab.json").write_text(json.dumps({f"##{symbol}": number for number, symbol in enumerate(SYMBOLS)}))
    model = recognizer(SYMBOLS)
    with pytest.raises(QuantkitError, match="need a tokenizer to join them"):
        quantkit.compare(model, model, SPOKEN, metric=metric, tokenizer=tmp_path, jobs=1)


def test_class_names_that_cannot_spell_are_refused():
    model, samples = recognizer(SYMBOLS), Samples(SPOKEN, class_names=[f"##{symbol}" for symbol in SYMBOLS])
    with pytest.raises(QuantkitError, match="the class names: pieces such as"):
        quantkit.compare(model, model, samples, metric="wer", jobs=1)


def test_without_labels_the_float_models_text_is_the_truth(vocabulary):
    models = recognizer(SYMBOLS), recognizer(SYMBOLS, "tb")
    comparison = quantkit.compare(*models, SPOKEN, metric="wer", max_drop=10, tokenizer=vocabulary, jobs=1)
    (wer,) = comparison.metrics
    assert (wer.float_value, wer.quantized_value) == (None, 50) and 0 < wer.low < 50 < wer.high
    assert comparison.missed


def test_texts_that_all_stay_still_leave_room_for_a_few_errors(vocabulary):
    model = recognizer(SYMBOLS)
    (wer,) = quantkit.compare(model, model, SPOKEN, metric="wer", tokenizer=vocabulary, jobs=1).metrics
    assert (wer.quantized_value, wer.high) == (0, pytest.approx(300 / 60))


def test_labels_and_a_vocabulary_give_the_word_error_rate_unasked(vocabulary):
    noisy = SPOKEN + np.float32(0.05 * np.random.default_rng(0).normal(size=SPOKEN.shape))
    labelled = Samples(noisy, labels=["cat bat", "a cab"] * 15)
    (wer,) = quantkit.quantize(recognizer(SYMBOLS), labelled, tokenizer=vocabulary, jobs=1).comparison.metrics
    assert (wer.name, wer.float_value, wer.quantized_value) == ("wer", 0, 0)
    tuned = quantkit.tune(recognizer(SYMBOLS), labelled, metric="cer", max_drop=20, tokenizer=vocabulary, jobs=1)
    assert tuned.met and tuned.checks[0].metric.name == "cer"


def test_labels_that_the_float_model_misses_prove_nothing(vocabulary):
    model = recognizer(SYMBOLS)
    comparison = quantkit.compare(model, model, Samples(SPOKEN, labels=["x y"] * 30), tokenizer=vocabulary, jobs=1)
    assert comparison.float_at_chance and ["its WER is 100.00%" in warning for warning in comparison.warnings] == [True]


@pytest.mark.parametrize(
    ("names", "message"), [(None, "needs the characters"), (["a", "b"], "scores the 2 characters")]
)
def test_the_characters_must_be_the_models(names, message):
    model = recognizer(SYMBOLS)
    with pytest.raises(QuantkitError, match=message):
        quantkit.compare(model, model, Samples(SPOKEN, class_names=names), metric="wer", jobs=1)


def delayed():
    """It gives every character a frame later."""
    net = Net()
    frames = permute(net, net.input([1, FRAMES, len(SYMBOLS)]), 0, 2, 1)
    later = net.dense(frames, weights=8 * np.roll(np.eye(FRAMES, dtype=np.float32), 1, axis=0))
    return net.build(permute(net, later, 0, 2, 1))


def test_characters_that_only_move_in_time_are_no_damage(vocabulary):
    models = recognizer(SYMBOLS), delayed()
    spelled = quantkit.compare(*models, SPOKEN, tokenizer=vocabulary, jobs=1)
    assert (spelled.task, spelled.far) == ("transcript", False)
    assert [measure.value for measure in spelled.measures] == pytest.approx([0, 0], abs=1e-3)
    assert quantkit.compare(*models, SPOKEN, tokenizer=vocabulary, task="tokens", jobs=1).far


@pytest.mark.parametrize("classes_first", [False, True])
def test_wrong_characters_are_damage_without_any_alphabet(classes_first):
    models = [recognizer(SYMBOLS, confuses, classes_first) for confuses in (None, "tb")]
    comparison = quantkit.compare(*models, SPOKEN, task="transcript", jobs=1)
    divergence, changed = comparison.measures
    assert comparison.far and divergence.value > 0.3
    assert changed.value == pytest.approx(100 * 2 / 12)
