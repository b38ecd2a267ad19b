"""Turns a sample and some tokens into the calls in which an encoder-decoder reads them.

The encoder is called once for each sample. The decoder takes some of its outputs and some tokens, and scores the next
token. With caches it takes one token in each call. Without them it reads the whole text so far again, padded.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantkit.kernels import Array
from quantkit.language.feeding import Chunk, Feed, Mask, value_of
from quantkit.runtime.program import Call, Entry

Feeds = tuple[Feed | Mask | int, ...]
"""What each input of a signature takes. A number is the position of an input that the encoder takes too."""


@dataclass(frozen=True)
class EncoderDecoder:
    links: Mapping[str, str]
    entries: tuple[Entry, ...]
    """With those links. Of the two halves, only the logits come back."""
    encoder: int
    decoder: int
    feeds: Feeds
    """The decoder's."""
    context: int
    """How many tokens the decoder can read."""
    others: Mapping[int, Feeds]
    """By entry point, further signatures that read tokens, such as a prefill."""
    takes_text: bool
    """Whether the encoder reads tokens, and not a recording or a picture."""

    @property
    def entry(self) -> Entry:
        """The decoder's."""
        return self.entries[self.decoder]

    @property
    def tokens(self) -> int:
        """Where they are among the decoder's inputs."""
        return self.feeds.index(Feed.TOKENS)

    @property
    def vocabulary(self) -> int:
        assert self.entry.logits is not None
        return self.entry.outputs[self.entry.logits].shape[-1]

    @property
    def rereads(self) -> bool:
        """Whether the decoder takes the whole text in each call."""
        return math.prod(self.entry.inputs[self.tokens].shape) > 1

    @cached_property
    def from_encoder(self) -> dict[int, int]:
        """From the position of each of the decoder's inputs that the encoder feeds to that of the encoder's output."""
        given = {buffer: position for position, buffer in self.entries[self.encoder].gives}
        return {position: given[buffer] for position, buffer in self.entry.takes if buffer in given}

    def calls(self, inputs: tuple[Array, ...], tokens: Sequence[int]) -> tuple[Call, ...]:
        """For the encoder's inputs and the tokens that the decoder is to read."""
        if self.rereads:
            return Call(self.encoder, inputs), self.step(inputs, tokens, 0)
        return Call(self.encoder, inputs), *(self.step(inputs, [token], at) for at, token in enumerate(tokens))

    def step(self, inputs: tuple[Array, ...], tokens: Sequence[int], start: int) -> Call:
        return self._call(self.decoder, self.feeds, inputs, tokens, start)

    def other_calls(self, inputs: tuple[Array, ...], tokens: Sequence[int]) -> tuple[Call, ...]:
        """They go before the decoder's, which write over whatever these put in the caches."""
        return tuple(self._call(entry, feeds, inputs, tokens, 0) for entry, feeds in self.others.items())

    def _call(self, number: int, feeds: Feeds, inputs: tuple[Array, ...], tokens: Sequence[int], start: int) -> Call:
        """No token sees a later one, so the padding can pass for text."""
        ports = self.entries[number].inputs
        length = math.prod(ports[feeds.index(Feed.TOKENS)].shape)
        chunk = Chunk(np.pad(tokens, (0, length))[:length], start, length)
        pairs = zip(feeds, ports, strict=True)
        return Call(number, tuple(inputs[f] if isinstance(f, int) else value_of(f, port, chunk) for f, port in pairs))
