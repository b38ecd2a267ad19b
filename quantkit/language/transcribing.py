"""Lets an encoder-decoder write for a sample, always taking its likeliest token."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.data.tokenizer import Tokenizer
from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.language.encoder_decoder import EncoderDecoder
from quantkit.language.prompts import Prompt
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner

# A worker keeps only its last models, so the float one writes for this many samples before others get their turn.
_SAMPLES_AT_A_TIME = 64


def expects(pair: EncoderDecoder, program: Program, runner: Runner, first: int, second: int) -> bool:
    """Whether the second token is likelier after the first than one drawn at random.

    The encoder gets a blank input, so that the answer is the same whatever the samples are. Ones leave a mask open.
    """
    blank = tuple(np.ones(port.shape, port.dtype) for port in pair.entries[pair.encoder].inputs)
    sample = Sample(pair.calls(blank, [first]), written=(first, second))
    try:
        ((_, (outputs,)),) = runner.predict([program], [sample])
    except QuantkitError as error:
        raise QuantkitError(f"Give --prompt, since a run that was to find the first tokens failed. {error}") from error
    assert pair.entry.logits is not None
    logits = outputs[-1][pair.entry.logits].ravel()[: pair.vocabulary]
    return bool(logits[second] > np.logaddexp.reduce(logits) - np.log(pair.vocabulary))


@dataclass(frozen=True)
class Transcriber:
    pair: EncoderDecoder
    prompt: Prompt
    tokenizer: Tokenizer
    runner: Runner

    def write(self, program: Program, inputs: tuple[Array, ...], known: Sequence[int] = ()) -> tuple[int, ...]:
        """The tokens from the prompt's first to the stop, or to the end of the context. It goes on from the `known`."""
        pair = self.pair
        known = known or self.prompt.choices[0][:1]
        if pair.rereads:
            steps = [pair.step(inputs, known, 0)] * (pair.context - len(known))
        else:
            steps = [pair.step(inputs, [0], place) for place in range(len(known), pair.context)]
        request = {
            "prompt": Sample(pair.calls(inputs, known), written=(*known, 0)).message,
            "steps": [tuple(call) for call in steps],
            "tokens": pair.tokens,
            "start": len(known) if pair.rereads else None,
            "choices": self.prompt.choices[len(known) :],
            "stops": self.prompt.stops,
        }
        return (*known, *self.runner.ask("generate", [program], request)["tokens"])

    def with_calls(self, program: Program, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Each sample of the encoder, followed by the calls in which the decoder reads what this model wrote for it."""

        def completed(sample: Sample) -> Sample:
            inputs = sample.calls[0].inputs
            written = self.write(program, inputs)
            first, *steps = self.pair.calls(inputs, written[:-1])
            return replace(sample, calls=(first, *self.pair.other_calls(inputs, written), *steps), written=written)

        while some := list(itertools.islice(samples, _SAMPLES_AT_A_TIME)):
            yield from list(self.runner.map(completed, some))

    def has_stopped(self, written: Sequence[int]) -> bool:
        return written[-1] in self.prompt.stops

    def own_tokens(self, written: tuple[int, ...]) -> tuple[int, ...]:
        """Without the prompt and the stop."""
        return written[len(self.prompt) : len(written) - self.has_stopped(written)]

    def text(self, written: tuple[int, ...]) -> str:
        return self.tokenizer.decode(self.own_tokens(written)).strip()
