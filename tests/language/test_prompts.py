"""What an encoder-decoder starts from, and when its own text is broken."""

import json
from dataclasses import replace

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Samples
from quantkit.data.store import Shelf
from quantkit.data.tokenizer import load_tokenizer, of_characters
from quantkit.evaluation.free_running import REPEATS, STOPS_EARLY, FreeRuns, fault_of
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.formats.programs import export_program
from quantkit.formats.source import TokenizerFile
from quantkit.language.pairing import NotPaired, find_encoder_decoder
from quantkit.language.prompts import Prompt, prompt_for
from quantkit.language.text_format import TextFormat
from quantkit.language.transcribing import Transcriber, expects
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner
from tests.builder import load
from tests.language.decoders import Tiny
from tests.language.recognizers import STOP, TOKENS, Copier, ids_of, recordings

SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
WHISPER_TOKENS = ["a", *(f"<|{name}|>" for name in SPECIAL)]
WHISPER = of_characters(dict(enumerate(WHISPER_TOKENS)), "it")
PLAIN = of_characters(dict(enumerate(["<s>", "<pad>", "</s>", "a"])), "it")


def prompt(tokenizer, language=None, given=None, vocabulary=100, expected=True, **about):
    found = prompt_for(
        TextFormat(tokenizer, LanguageMetadata(**about)), vocabulary, language, given, lambda *_: expected
    )
    return [tokens[0] if len(tokens) == 1 else tokens for tokens in found.choices], found.stops


def test_whisper_chooses_its_language_unless_it_is_told():
    assert prompt(WHISPER) == ([2, (3, 4), 6, 7], (1,))
    assert prompt(WHISPER, " DE")[0] == [2, 4, 6, 7]
    assert prompt(WHISPER, "de", "aa")[0] == [2, 4, 6, 7, 0, 0]
    assert prompt(WHISPER, "en", vocabulary=51_864)[0] == [2, 7]
    with pytest.raises(QuantkitError, match="no language 'translate'"):
        prompt(WHISPER, "translate")


def test_other_models_start_as_their_tokenizer_or_bundle_says():
    assert prompt(replace(PLAIN, end=(2,))) == ([1], (2,))
    assert prompt(replace(PLAIN, start=(0,), end=(2,))) == ([2, 0], (2,))
    assert prompt(replace(PLAIN, start=(0,), end=(2,)), expected=False) == ([2], (2,))
    assert prompt(replace(PLAIN, start=(0,))) == ([0], (2,))
    assert prompt(PLAIN, start=(3, 3), stops=("<s>",)) == ([3, 3], (0,))
    assert prompt(WHISPER, start="<|startoftranscript|>")[0] == [2, (3, 4), 6, 7]


def test_a_prompt_that_starts_with_a_special_token_is_the_whole_prompt():
    pytest.importorskip("tokenizers")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": number, "content": token, **flags} for number, token in enumerate(WHISPER_TOKENS) if number]
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(WHISPER_TOKENS)}, "merges": []}
    content = json.dumps({"version": "1.0", "added_tokens": added, "model": model}).encode()
    tokenizer = load_tokenizer(TokenizerFile("tokenizer.json", content))
    assert prompt(tokenizer, given="<|startoftranscript|><|de|><|translate|>")[0] == [2, 4, 5]
    assert prompt(tokenizer, given="2, 3")[0] == [2, 3]
    with pytest.raises(QuantkitError, match="spells out the whole prompt"):
        prompt(tokenizer, "en", "2, 3")


def test_a_language_model_with_a_prefill_is_no_encoder_decoder():
    assert find_encoder_decoder(load(Tiny().build()), {}) is None


def test_an_input_that_nothing_feeds_is_named():
    model = load(Copier().build())
    model.signatures[1].outputs = {"logits": 0, "new": 1, "kv_v": 2}
    assert set(find_encoder_decoder(model, {}).links.values()) == {"heard", "kv_k", "kv_v"}
    model.subgraphs[1].outputs[1].shape = (1, 3)
    with pytest.raises(NotPaired, match="the input kv_k of decode"):
        find_encoder_decoder(model, {})


@pytest.fixture(scope="module")
def copier():
    """A transcriber whose second token is one of a, b and c, and its model's file."""
    model = load(Copier().build())
    pair = find_encoder_decoder(model, {})
    with Runner(jobs=1) as runner:
        program = replace(export_program(model, runner, "the model"), entries=pair.entries)
        yield Transcriber(pair, Prompt(((0,), tuple(ids_of("abc"))), (STOP,)), PLAIN, runner), program


def test_an_open_place_of_the_prompt_takes_the_likeliest_of_its_choices(copier):
    transcriber, program = copier
    assert transcriber.write(program, (recordings(["bed"]),)) == (0, *ids_of("bed"), STOP)
    assert transcriber.write(program, (recordings(["zed"]),))[1] in ids_of("abc")


def test_a_model_expects_the_token_that_it_would_write_and_not_every_other(copier):
    transcriber, program = copier
    pair = transcriber.pair
    free = replace(transcriber, prompt=Prompt(((0,),), (STOP,)))
    written = free.write(program, (np.ones_like(recordings([""])),))[1]
    expected = [token for token in range(pair.vocabulary) if expects(pair, program, free.runner, 0, token)]
    assert written in expected and len(expected) < pair.vocabulary / 2


def test_a_start_token_that_the_model_does_not_expect_costs_it_no_letter(tmp_path):
    pytest.importorskip("tokenizers")
    pytest.importorskip("jiwer")
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(TOKENS)}, "merges": []}
    frame = {"type": "BertProcessing", "cls": ["<c>", TOKENS.index("<c>")], "sep": ["</s>", STOP]}
    content = {"version": "1.0", "model": model, "post_processor": frame, "decoder": {"type": "Fuse"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    words = ["bed", "cat", "zebra"]
    samples, built = Samples(recordings(words), labels=words), Copier().build()
    (wer,) = quantkit.compare(built, built, samples, metric="wer", tokenizer=tmp_path, jobs=1).metrics
    assert wer.float_value == 0


@pytest.mark.parametrize(
    ("expected", "actual", "fault"),
    [
        ("abcdefghi.", "abcdef.", STOPS_EARLY),
        ("abcdefghi.", "abcdefg.", ""),
        ("ab.", ".", STOPS_EARLY),
        ("abcd.", "ab.", ""),
        ("abcdefghi.", "abcdefdefdefdef", REPEATS),
        ("abcdefghi.", "abcdefdefghi.", ""),
        ("abababababababab", "ab.", ""),
        ("abababababababab", "cdcdcdcdcdcdcdcd", ""),
    ],
)
def test_a_text_is_broken_if_it_stops_early_or_repeats(copier, expected, actual, fault):
    def written(text):
        return (0, 3, *ids_of(text.removesuffix(".")), *[STOP] * text.endswith("."))

    assert fault_of(copier[0], written(expected), written(actual)) == fault


@pytest.mark.parametrize(("gap", "fault"), [(0.2, ""), (2.0, STOPS_EARLY)])
def test_what_follows_a_near_tie_is_forgiven(copier, gap, fault):
    transcriber, program = copier
    (sample,) = transcriber.with_calls(program, iter([Sample((Call(0, (recordings(["abcdefghi"]),)),))]))
    expected = 9 * np.eye(32, dtype=np.float32)[list(sample.written[1:])]
    actual = expected.copy()
    expected[2, STOP], actual[2, STOP] = 9 - gap, 10
    runs = FreeRuns(transcriber, Shelf(transcriber.runner.scratch_file))
    runs.add(sample, expected, actual)
    stopping = export_program(load(Copier(stuck_at=2).build()), transcriber.runner, "another")
    (run,) = runs.of(replace(stopping, entries=program.entries))
    assert (run.written, run.fault) == ((0, *ids_of("ab"), STOP), fault)
