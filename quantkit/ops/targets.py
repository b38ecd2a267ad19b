"""The devices that a model can be written for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    runtime: str
    """Whose column of the op table applies, and which runtime verifies the result."""
    prefers_integers: bool = False
    """Whether inputs and outputs default to integers, and every op that can be integer is."""
    xnnpack: bool = False
    """Whether integer ops that XNNPACK does not take are slow there."""


TARGETS = {
    "litert": Target("litert", xnnpack=True),
    "tflite-runtime": Target("tflite-runtime"),
    "micro": Target("micro", prefers_integers=True),
    "ethos-u": Target("micro", prefers_integers=True),
}
