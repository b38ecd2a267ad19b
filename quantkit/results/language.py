"""What a comparison of two language models shows beside its figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Continuation:
    """What each model writes after a prompt, always taking its likeliest token."""

    prompt: str
    float_text: str | None
    """None if the float model was too large to be loaded whole."""
    quantized_text: str
