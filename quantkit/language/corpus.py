"""Cuts text into the windows of tokens that a decoder is fitted to and judged on."""

import logging
from collections.abc import Iterator

import numpy as np

from quantkit.data.documents import Document
from quantkit.data.selection import spread
from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.language.decoder import Decoder

_log = logging.getLogger(__name__)

# A longer window shows attention over more context, but its cost grows with the square, and fewer texts are seen.
WINDOW_TOKENS = 256
# Short text is cut into shorter windows, down to this length, so that some can be held out.
SHORTEST_WINDOW = 16
_MIN_WINDOWS = 8
# A large corpus is cut into pieces of about this many characters, and only some are tokenized.
_PIECE_CHARACTERS = 1 << 16
_MIN_PIECES = 64


def windows_of(
    documents: list[Document],
    decoder: Decoder,
    tokenizer: Tokenizer | None,
    count: int,
    seed: int,
    length: int | None = None,
) -> Array:
    """[window, token], spread evenly over the text. A count of 0 takes all. Each starts as the model's texts do."""
    random = np.random.default_rng(seed)
    pieces = list(_pieces(documents))
    chosen = spread(len(pieces), count and max(count, _MIN_PIECES), random)
    tokens = np.concatenate([_tokens(pieces[number], tokenizer) for number in chosen] or [np.zeros(0, np.int64)])
    start = np.array(tokenizer.start if tokenizer else (), np.int64)
    _check_range(np.concatenate([start, tokens]), decoder)
    if len(tokens) < SHORTEST_WINDOW:
        raise QuantkitError(
            f"The text has only {len(tokens)} tokens. Give several pages; ten thousand words is plenty."
        )
    length = length or min(WINDOW_TOKENS, decoder.context, max(len(tokens) // _MIN_WINDOWS, SHORTEST_WINDOW))
    own = length - len(start)
    available = tokens[: len(tokens) // own * own].reshape(-1, own)
    rows = available[list(spread(len(available), count, random))]
    _log.info("Took %d windows of %d tokens from %d tokens of text.", len(rows), length, len(tokens))
    return np.concatenate([np.broadcast_to(start, (len(rows), len(start))), rows], axis=1)


def _pieces(documents: list[Document]) -> Iterator[str | Array]:
    """Short texts are joined with a blank line between them, and long ones are cut."""
    text = "\n\n".join(document.content.strip() for document in documents if isinstance(document.content, str))
    yield from (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
    if ids := [document.content for document in documents if not isinstance(document.content, str)]:
        yield np.concatenate(ids, dtype=np.int64)


def _tokens(piece: str | Array, tokenizer: Tokenizer | None) -> Array:
    if not isinstance(piece, str):
        return piece
    if tokenizer is None:
        raise QuantkitError(
            "Text needs the model's tokenizer. Give --tokenizer with its tokenizer.json or SentencePiece model, "
            "or give the model's bundle, or token ids."
        )
    return np.array(tokenizer.encode(piece), np.int64)


def _check_range(tokens: Array, decoder: Decoder) -> None:
    outside = tokens[(tokens < 0) | (tokens >= decoder.vocabulary)]
    if len(outside):
        raise QuantkitError(
            f"The text has the token {outside[0]}, but the model's tokens run from 0 to {decoder.vocabulary - 1}. "
            "Use the model's own tokenizer."
        )
