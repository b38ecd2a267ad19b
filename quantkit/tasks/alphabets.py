"""The characters of a model that scores them for each frame, as wav2vec2 and text recognizers do."""

from typing import Any

from quantkit.data.class_lists import own_class_names, read_classes
from quantkit.data.options import Samples
from quantkit.data.tokenizer import Tokenizer, load_tokenizer, of_characters
from quantkit.errors import QuantkitError
from quantkit.evaluation.matching import holds_reals
from quantkit.evaluation.metrics.error_rates import frame_outputs
from quantkit.formats.source import Source
from quantkit.runtime.program import Program


def alphabet_of(source: Source, program: Program, data: Any) -> Tokenizer | None:
    """Its tokenizer, or else its class names."""
    if source.tokenizer:
        return load_tokenizer(source.tokenizer)
    own = own_class_names(program, program.entries[0])
    names = read_classes(Samples(None).around(data).class_names, own, warn=lambda kind, text: None).names
    return of_characters(names, "the class names") if names else None


def spells_its_tokens(source: Source, program: Program, data: Any, transcribed: bool) -> bool:
    """Whether an output scores the tokenizer's characters or, if texts are to be `transcribed`, the class names."""
    takes_reals = all(holds_reals(port) for entry in program.entries for port in entry.inputs[:1])
    if data is None or not (transcribed or (source.tokenizer and takes_reals)):
        return False
    try:
        alphabet = alphabet_of(source, program, data)
    except QuantkitError:
        if transcribed or (source.tokenizer and source.tokenizer.named):
            raise
        return False  # A bundle's tokenizer may be for another of its models.
    return alphabet is not None and any(frame_outputs(program.entries, alphabet))
