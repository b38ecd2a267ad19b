import io
import json

import numpy as np
import pytest

from quantkit import QuantkitError
from quantkit.data.documents import listed_text, read_documents
from quantkit.data.tokenizer import Tokenizer, load_tokenizer
from quantkit.formats.language_metadata import LanguageMetadata
from quantkit.formats.source import TokenizerFile
from quantkit.language.corpus import windows_of
from quantkit.language.decoder import find_decoder
from quantkit.language.text_format import TextFormat
from tests.builder import load
from tests.language.decoders import Tiny, text, token_ids, tokenizer_json

BY_LETTER = Tokenizer(lambda words: [ord(letter) % 90 for letter in words], str, lambda _: None, 96, start=(95,))


def windows(data, count=0, tokenizer=BY_LETTER):
    return windows_of(
        read_documents(data),
        find_decoder(load(Tiny().build())),
        TextFormat(tokenizer, LanguageMetadata()),
        count,
        seed=0,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    words = text(900) + "naïve\n"
    (tmp_path / "a.TXT").write_text(words, encoding, newline=newline)
    assert np.array_equal(windows(tmp_path / "a.TXT"), windows([words]))


@pytest.mark.parametrize(
    ("record", "content"),
    [
        ("plain", "plain"),
        ({"id": 4, "text": "words", "url": "no"}, "words"),
        ({"completion": "there", "prompt": "hello"}, "hello\nthere"),
        ({"messages": [{"role": "user", "content": "a"}, {"content": [{"type": "text", "text": "b"}]}]}, "a\nb"),
        ({"input_ids": [3, 4], "text": "ignored"}, [3, 4]),
        ([5, 6], [5, 6]),
    ],
)
def test_the_forms_of_json_lines(tmp_path, record, content):
    (tmp_path / "a.jsonl").write_text(f"\n{json.dumps(record)}\n\n")
    (document,) = read_documents(tmp_path / "a.jsonl")
    assert np.array_equal(document.content, content)


@pytest.mark.parametrize(("line", "message"), [("{oops", "Line 2 .* not JSON"), ('{"x": 1}', "Line 2 .* neither text")])
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(QuantkitError, match=message):
        read_documents(tmp_path / "a.jsonl")


def test_a_folder_is_read_in_order_without_its_hidden_files(tmp_path):
    (tmp_path / "inner").mkdir()
    for name, content in {
        "b.txt": "two",
        "a.jsonl": '"one"',
        "inner/c.md": "three",
        "._b.txt": "x",
        "d.png": "x",
    }.items():
        (tmp_path / name).write_text(content)
    assert [document.content for document in read_documents(tmp_path)] == ["one", "two", "three"]


def test_token_ids_in_any_container_need_no_tokenizer(tmp_path):
    ids = token_ids(10, 48)
    np.save(tmp_path / "ids.npy", ids.reshape(-1))
    np.savez(tmp_path / "ids.npz", input_ids=ids)
    for data in (ids, ids.tolist(), list(ids), ids.reshape(-1).tolist(), tmp_path / "ids.npy", tmp_path / "ids.npz"):
        assert np.array_equal(windows(data, tokenizer=None), ids)


def test_text_may_come_from_a_generator_a_function_or_a_data_set():
    records = [{"text": "one"}, {"text": "two"}]
    for data in (listed_text(iter(records)), lambda: iter(records), dict(enumerate(records)).values()):
        assert [document.content for document in read_documents(data)] == ["one", "two"]
    assert list(listed_text(iter([1.5, 2.5]))) == [1.5, 2.5]


def test_samples_for_each_input_are_not_text():
    assert read_documents([{"tokens": token_ids(1, 1), "input_pos": token_ids(1)}]) is None
    assert read_documents({"decode": {"tokens": token_ids(4, 1)}}) is None


def test_windows_are_spread_over_the_text_and_each_gets_the_start_token():
    chosen = windows(np.arange(47 * 40) // 47, count=4)
    assert chosen.shape == (4, 48)
    assert (chosen[:, 0] == 95).all()
    assert (chosen[:, 1] // 10).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "tokenizer", "message"),
    [
        (["short"], BY_LETTER, "only 5 tokens"),
        ([text(900)], None, "`tokenizer=...`"),
        (np.arange(100), None, "token 96, but the model's tokens run from 0 to 95"),
    ],
)
def test_text_that_cannot_serve(data, tokenizer, message):
    with pytest.raises(QuantkitError, match=message):
        windows(data, tokenizer=tokenizer)


def test_a_hugging_face_tokenizer():
    pytest.importorskip("tokenizers")
    tokenizer = load_tokenizer(TokenizerFile("it", b"\xef\xbb\xbf" + tokenizer_json(framed=True)))
    assert (tokenizer.encode("ab"), tokenizer.start, tokenizer.end, tokenizer.padding) == ([5, 6], (1,), (2,), 3)
    with pytest.raises(QuantkitError, match="neither a Hugging Face"):
        load_tokenizer(TokenizerFile("it", b'{"model_type": "gpt2"}'))


def vocabulary_of(ids):
    return load_tokenizer(TokenizerFile("vocab.json", json.dumps(ids).encode()))


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ({"a": 0, "cat": 1, "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}cat": 2}, "pieces such as '.cat'"),
        ({"a": 0, "cat": 1, "##s": 2}, "pieces such as '##s'"),
        ({"a": 0, "cat</w>": 1}, "pieces such as 'cat</w>'"),
        ({"ca@@": 0, "t": 1}, "pieces such as 'ca@@'"),
        ({"<|en|>": 50259, "<|de|>": 50261}, "only 2 of the ids up to 50261"),
        ({"a": 1}, "only 1 of the ids up to 1"),
    ],
)
def test_a_vocabulary_that_would_misspell_its_text_is_refused(ids, cause):
    with pytest.raises(QuantkitError, match=f"vocab.json: {cause}.*tokenizer.json"):
        vocabulary_of(ids)


def test_a_vocabulary_may_leave_out_its_blank_and_have_letters_that_look_like_marks():
    letters = "#|@\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    vocabulary = vocabulary_of({letter: number for number, letter in enumerate(letters, start=1)})
    assert vocabulary.decode(range(5)) == letters.replace("|", " ")


@pytest.mark.parametrize(("start", "encoding"), [("\n", "utf-8"), (" \t\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_a_tokenizer_json_may_start_with_white_space(start, encoding):
    pytest.importorskip("tokenizers")
    content = (start + json.dumps(json.loads(tokenizer_json()), indent=2)).encode(encoding)
    assert load_tokenizer(TokenizerFile("it", content)).encode("ab") == [5, 6]


def test_a_sentencepiece_model():
    library = pytest.importorskip("sentencepiece")
    lines = iter(text(2000).splitlines())
    library.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(file := io.BytesIO()), vocab_size=60, minloglevel=2, num_threads=1
    )
    tokenizer = load_tokenizer(TokenizerFile("it", file.getvalue()))
    assert tokenizer.decode([*tokenizer.encode("some words"), 90]) == "some words"
    assert tokenizer.start == (1,)
    with pytest.raises(QuantkitError, match="nor a SentencePiece"):
        load_tokenizer(TokenizerFile("it", b"[PAD]\n[UNK]\n"))
