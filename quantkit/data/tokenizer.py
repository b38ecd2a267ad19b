"""One interface over Hugging Face's tokenizers, SentencePiece, and plain vocabularies of characters."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.extras import language_package
from quantkit.files import PathLike, open_text
from quantkit.formats.source import TokenizerFile

_NAMES_IN_A_FOLDER = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
# A SentencePiece model starts with a line break and a length, which may read as a brace. No quote follows there.
_JSON_START = re.compile(r'\s*\{\s*"')
_VOCABULARY_START = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\d')
_SPECIAL = re.compile(r"<.+>|\[.+\]")
# How byte-level BPE, WordPiece and their kin mark the start or end of a word. Only their tokenizer can join them.
_MARKED_PIECE = re.compile("(\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}|##).+|.+(</w>|@@)")
# Such a vocabulary marks a fifth of its pieces or more. Any other may have a few that look marked by chance.
_MARKED_SHARE = 0.05


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]
    """The ids of a text, with no special token added."""
    decode: Callable[[Sequence[int]], str]
    find: Callable[[str], int | None]
    """The id of one token."""
    size: int
    start: tuple[int, ...] = ()
    """The special tokens that go before a text, such as <s> or [CLS]."""
    end: tuple[int, ...] = ()
    """Those that go after it when an encoder reads it, such as [SEP]."""
    padding: int = 0


def read_tokenizer(path: PathLike) -> TokenizerFile:
    """The file that the user named, or the tokenizer in a folder such as Hugging Face's."""
    file = Path(path).expanduser()
    if file.is_dir():
        file = next((file / name for name in _NAMES_IN_A_FOLDER if (file / name).exists()), file / "tokenizer.json")
    try:
        return TokenizerFile(str(file), file.read_bytes(), named=True)
    except OSError as error:
        raise QuantkitError(f"Cannot read the tokenizer {file}: {error.strerror}. Check the path.") from error


def load_tokenizer(file: TokenizerFile) -> Tokenizer:
    with open_text(file.content, file.title, errors="replace") as stream:
        text = stream.read()
    is_json = _JSON_START.match(text)
    if is_json and (ids := _vocabulary_in(text)):
        return of_characters({number: token for token, number in ids.items()}, file.title)
    library = language_package("tokenizers" if is_json else "sentencepiece", f"Using {file.title}")
    if is_json and not library.__version__.startswith("0."):
        raise QuantkitError(f'Using {file.title} needs tokenizers below version 1: pip install "tokenizers<1"')
    try:
        return _from_json(library, text) if is_json else _from_sentencepiece(library, file.content)
    except Exception as error:  # tokenizers raises nothing more specific.
        raise QuantkitError(
            f"Cannot use {file.title}: it is neither a Hugging Face tokenizer.json nor a SentencePiece model ({error})."
        ) from error


def _vocabulary_in(text: str) -> dict[str, int]:
    """Of a vocab.json, as wav2vec2's. It is empty for any other text."""
    try:
        content = json.loads(text) if _VOCABULARY_START.match(text) else {}
    except (ValueError, RecursionError):
        return {}
    return content if all(type(number) is int for number in content.values()) else {}


def of_characters(tokens: Mapping[int, str], title: str) -> Tokenizer:
    """For tokens that are letters or pieces of words, by their ids. Only letters can tokenize a text."""
    _check_spellable(tokens, title)
    ids = {token: number for number, token in tokens.items()}
    spelled = {number: _spelling(token) for number, token in tokens.items()}
    by_letter = {letter: number for number, letter in spelled.items()}

    def encode(text: str) -> list[int]:
        if any(len(letters) > 1 for letters in by_letter) or not by_letter.keys() >= set(text):
            raise QuantkitError(f"A plain vocabulary cannot tokenize {text[:40]!r}. Give the model's tokenizer.json.")
        return [by_letter[letter] for letter in text]

    def decode(numbers: Sequence[int]) -> str:
        return "".join(spelled.get(number, "") for number in numbers)

    return Tokenizer(encode, decode, ids.get, max(tokens) + 1, padding=ids.get("<pad>", 0))


def _check_spellable(tokens: Mapping[int, str], title: str) -> None:
    marked = [token for token in tokens.values() if _MARKED_PIECE.fullmatch(token)]
    if len(marked) > _MARKED_SHARE * len(tokens):
        cause = f"pieces such as {marked[0]!r} need a tokenizer to join them into words"
    elif min(tokens) < 0 or 2 * len(tokens) <= max(tokens) + 1:
        cause = f"only {len(tokens)} of the ids up to {max(tokens)} have a token there"
    else:
        return
    raise QuantkitError(f"Cannot write text with {title}: {cause}. Give the model's tokenizer.json as --tokenizer.")


def _spelling(token: str) -> str:
    if token.lower() in ("|", "<space>"):
        return " "
    return "" if _SPECIAL.fullmatch(token) else token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")


def _from_json(library: Any, text: str) -> Tokenizer:
    loaded = library.Tokenizer.from_str(text)
    # The callers cut and pad the texts themselves.
    loaded.no_padding()
    loaded.no_truncation()

    def encode(text: str) -> list[int]:
        return loaded.encode(text, add_special_tokens=False).ids

    # The special tokens are whatever the tokenizer puts around a word.
    word = encode("a")
    framed = loaded.encode("a").ids
    before = next(place for place in range(len(framed) + 1) if framed[place : place + len(word)] == word)
    paddings = (loaded.token_to_id(token) for token in ("[PAD]", "<pad>"))
    return Tokenizer(
        encode,
        lambda ids: loaded.decode(list(ids)),
        loaded.token_to_id,
        loaded.get_vocab_size(),
        start=tuple(framed[:before]),
        end=tuple(framed[before + len(word) :]),
        padding=next((found for found in paddings if found is not None), 0),
    )


def _from_sentencepiece(library: Any, content: bytes) -> Tokenizer:
    loaded = library.SentencePieceProcessor()
    loaded.LoadFromSerializedProto(content)

    def find(token: str) -> int | None:
        found = loaded.piece_to_id(token)
        return None if loaded.is_unknown(found) else found

    def decode(ids: Sequence[int]) -> str:
        # A model's table is often padded beyond its tokenizer's.
        return loaded.decode([number for number in ids if number < loaded.vocab_size()])

    return Tokenizer(
        loaded.encode,
        decode,
        find,
        loaded.vocab_size(),
        start=(loaded.bos_id(),) if loaded.bos_id() >= 0 else (),
        end=(loaded.eos_id(),) if loaded.eos_id() >= 0 else (),
        padding=max(loaded.pad_id(), 0),
    )
