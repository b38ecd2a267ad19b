"""The form of a row in the op table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from quantkit.kernels.affine import Affine, Range

RUNTIME_LETTERS = {"L": "litert", "O": "tflite-runtime", "M": "micro"}


@dataclass(frozen=True)
class Support:
    """Where one form of an op gives the right numbers, and the op version that the form needs."""

    runtimes: frozenset[str] = frozenset()
    version: int = 1


def on(letters: str, version: int = 1) -> Support:
    return Support(frozenset(RUNTIME_LETTERS[letter] for letter in letters), version)


@dataclass(frozen=True)
class Form:
    """One pairing of activation type and weight width, by how many scales the weights have."""

    channel: Support = Support()
    tensor: Support = Support()
    block: Support = Support()


@dataclass(frozen=True)
class WeightSpec:
    data: int
    """The input that the weights are applied to."""
    position: int
    bias: int | None
    axis: int
    """The weights' axis of output channels."""
    forms: Mapping[tuple[str, int], Form]
    """By activation type and weight bits. With float32 activations the kernel quantizes them as it runs."""
    needs_bias: bool = False
    repeats_scale: bool = False
    """Whether one scale must still be written once per channel."""


@dataclass(frozen=True)
class OpSpec:
    int8: Support = Support()
    int16: Support = Support()
    tied: bool = False
    """Whether all float inputs and outputs must share one scale and zero point."""
    moves: bool = False
    """Whether each output value is a copy of an input value."""
    fixed: Mapping[str, Affine] = field(default_factory=dict)
    """The output parameters that the kernel demands, by type."""
    weights: WeightSpec | None = None
    least_output_scale: Callable[[Sequence[float], str], float] | None = None
    """From the input scales and the type: below it a kernel aborts, refuses or overflows."""
    float_inputs: int = 1
    """How many input scales that function reads."""
    least_input_scale: float = 0.0
    visible: Mapping[str, Range] = field(default_factory=dict)
    """By type, the inputs that it can tell apart. Beyond them the output no longer changes."""
    int8_inputs: tuple[int, ...] = ()
    """Inputs that are int8 even when the data is int16."""
    tied_on: frozenset[str] = frozenset()
    """Runtimes whose kernel does not rescale, though others do."""
    written_as: Mapping[str, str] = field(default_factory=dict)
    """By type, the op that it is written as, if that is another. That type's support then has that op's version."""
    casts_stored: bool = False
    """Whether its integer form starts with a CAST of the stored integers to int32."""
    xnnpack: bool = True
    """Whether XNNPACK takes its int8 form."""

    def support(self, dtype: str) -> Support:
        return self.int8 if dtype == "int8" else self.int16
