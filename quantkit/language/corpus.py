"""Cuts text into the windows of tokens that a decoder is fitted to and judged on."""

import logging
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from quantkit.data.documents import Document
from quantkit.data.selection import spread
from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder
from quantkit.language.text_format import TextFormat, Turns

_log = logging.getLogger(__name__)

# A longer window shows attention over more context, but its cost grows with the square, and fewer texts are seen.
WINDOW_TOKENS = 256
# Short text is cut into shorter windows, down to this length, so that some can be held out.
SHORTEST_WINDOW = 16
_MIN_WINDOWS = 8
# A large corpus is cut into pieces of about this many characters, and only some are tokenized.
_PIECE_CHARACTERS = 1 << 16
_PIECE_CONVERSATIONS = 32
_MIN_PIECES = 64

_Piece: TypeAlias = str | list[Turns] | Array


def windows_of(
    documents: list[Document], decoder: Decoder, text: TextFormat, count: int, seed: int, length: int | None = None
) -> Array:
    """[window, token], spread evenly over the text. A count of 0 takes all. Each starts as the model's texts do."""
    random = np.random.default_rng(seed)
    pieces = list(_pieces(documents, text))
    chosen = spread(len(pieces), count and max(count, _MIN_PIECES), random)
    runs = [run for number in chosen for run in _tokens(pieces[number], text)]
    tokens = np.concatenate(runs or [np.zeros(0, np.int64)])
    start = np.array(text.start, np.int64)
    _check_range(np.concatenate([start, tokens]), decoder)
    if len(tokens) < SHORTEST_WINDOW:
        raise QuantkitError(
            f"The text has only {len(tokens)} tokens. Give several pages; ten thousand words is plenty."
        )
    length = length or min(window_length(decoder), max(len(tokens) // _MIN_WINDOWS, SHORTEST_WINDOW))
    own = length - len(start)
    has_conversations = any(isinstance(piece, list) for piece in pieces)
    firsts = _openings(runs, own) if has_conversations else range(0, len(tokens) - own + 1, own)
    rows = [np.concatenate([start, tokens[firsts[number] :][:own]]) for number in spread(len(firsts), count, random)]
    _log.info("Took %d windows of %d tokens from %d tokens of text.", len(rows), length, len(tokens))
    return np.array(rows, np.int64).reshape(-1, length)


def window_length(decoder: Decoder) -> int:
    return min(WINDOW_TOKENS, decoder.shortest_cache)


def long_window(windows: Array, last: Array, text: TextFormat, length: int) -> Array:
    """One window with others before it, so that its last tokens lie at the end of a cache of this length."""
    opening = len(text.start)
    others = [window[opening:] for window in windows if not np.array_equal(window, last)]
    # The second half is judged. A model that had read it before would copy it, and that hides most of its error.
    others = others or [last[opening : len(last) // 2]]
    before = np.resize(np.concatenate(others), max(length - len(last), 0))
    return np.concatenate([last[:opening], before, last[opening:]])


def _openings(runs: list[Array], length: int) -> list[int]:
    """Where the windows start. One that would start inside a conversation's last tokens starts with the next."""
    total = sum(map(len, runs))
    firsts: list[int] = []
    end = 0
    for run in runs:
        begin, end = end, end + len(run)
        if not firsts or begin >= firsts[-1] + length:
            firsts.append(begin)
        while firsts[-1] + 2 * length <= end:
            firsts.append(firsts[-1] + length)
    return [first for first in firsts if first + length <= total]


def _pieces(documents: list[Document], text: TextFormat) -> Iterator[_Piece]:
    """Short texts are joined with a blank line between them, and long ones are cut."""
    conversations: list[Turns] = [document.turns for document in documents if document.turns and text.has_template]
    others = [document.content for document in documents if not (document.turns and text.has_template)]
    words = "\n\n".join(content.strip() for content in others if isinstance(content, str))
    yield from (words[start : start + _PIECE_CHARACTERS] for start in range(0, len(words), _PIECE_CHARACTERS))
    step = _PIECE_CONVERSATIONS
    yield from (conversations[start : start + step] for start in range(0, len(conversations), step))
    if ids := [content for content in others if not isinstance(content, str)]:
        yield np.concatenate(ids, dtype=np.int64)


def _tokens(piece: _Piece, text: TextFormat) -> list[Array]:
    """A run of tokens for each conversation, or one for all of any other piece."""
    if isinstance(piece, np.ndarray):
        return [piece]
    if text.tokenizer is None:
        raise QuantkitError(
            "Text needs the model's tokenizer. Give --tokenizer with its tokenizer.json or SentencePiece model, "
            "or give the model's bundle, or token ids."
        )
    texts = [piece] if isinstance(piece, str) else map(text.conversation, piece)
    return [np.array(text.tokenizer.encode(words), np.int64) for words in texts]


def _check_range(tokens: Array, decoder: Decoder) -> None:
    outside = tokens[(tokens < 0) | (tokens >= decoder.vocabulary)]
    if len(outside):
        raise QuantkitError(
            f"The text has the token {outside[0]}, but the model's tokens run from 0 to {decoder.vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
