"""Why an op is not as the recipe asked. Code looks at the reason; only people read the message."""

from dataclasses import dataclass
from enum import Enum, auto


class Ground(Enum):
    """What a reason rests on, which says who may overrule it."""

    GIVEN = auto()
    """The user or an earlier step settled it."""
    KERNEL = auto()
    """No integer kernel can do the op's work. Nothing overrules that."""
    UNSEEN = auto()
    """There is no range to quantize to. Nothing overrules that either."""
    RUNTIME = auto()
    """A language model's runtime settles it. Nothing overrules that, and it is no breach of --integer-only."""
    EXACTNESS = auto()
    """Any rounding gives a wrong result, not a noisy one. Only a rule that names a precision overrules it."""
    ACCURACY = auto()
    """8 bits would probably harm the outputs. Where integers are insisted on, it becomes a warning."""
    ECONOMY = auto()
    """Integers would be slower or larger. Where they are insisted on, it is dropped."""
    WEIGHTS = auto()
    """It concerns only how the weights are stored."""


class Reason(Enum):
    """Each has a ground and a message, whose fields `because` fills in."""

    RULE = Ground.GIVEN, "a rule keeps it float"
    EQUALIZER = Ground.GIVEN, "it was added to even out channels, and rounding it would undo that"
    SHARED_VARIABLE = Ground.GIVEN, "another access of its variable stays float"
    OUTSIDE_THE_FLOW = Ground.GIVEN, "its subgraph is unused, or belongs to an op that stays float"

    NO_KERNEL = Ground.KERNEL, "it has no integer kernel"
    WRONG_KERNEL = Ground.KERNEL, "its integer kernel gives wrong numbers on some runtimes"
    CUSTOM_OP = Ground.KERNEL, "it is a custom op"
    CAST_FROM_FLOAT = Ground.KERNEL, "it converts from float, or between types that no integer op takes"
    LOOP_CONDITION = Ground.KERNEL, "it compares floats to end a loop, which rounded values might never do"
    TARGET_REFUSES_OP = Ground.KERNEL, "{refusal}"
    COMPUTED_WEIGHTS = Ground.KERNEL, "its weights or its bias are not constants"
    MIXED_INPUTS = Ground.KERNEL, "its inputs are not all float, though its output is declared so"
    CONSTANT_INPUT = Ground.KERNEL, "its input is a constant"
    FOREIGN_STATE = Ground.KERNEL, "it reads the state of another op"
    INFINITE_VALUES = Ground.KERNEL, "it reads or writes values that are infinite, or nearly so"
    DIVISOR_CROSSES_ZERO = Ground.KERNEL, "its divisor crosses zero, which is an error in the integer kernel"
    EMPTY_SUM = Ground.KERNEL, "its input may be empty, and the integer kernel then leaves its output unwritten"
    COARSE_TABLE = Ground.KERNEL, "it changes too fast over its input's range for a table of 256 results"
    DIVISION_BY_ZERO = Ground.KERNEL, "it divides by zero"
    STORED_FORM = (
        Ground.KERNEL,
        "its weights are already quantized, in a form that the {precision} kernel does not take",
    )
    RECURRENT_WEIGHTS = Ground.KERNEL, "its weights are not float constants"
    SVDF_ACTIVATION = Ground.KERNEL, "the integer kernel supports only RELU"
    LSTM_CELL_KIND = Ground.KERNEL, "the integer kernel supports only TANH cells with full recurrent weights"
    LSTM_CELL_SIZE = Ground.KERNEL, "its cell exceeds 64, the most that the integer kernel holds"
    LSTM_PEEPHOLES = Ground.KERNEL, "the integer kernel gives wrong numbers for peepholes together with a projection"

    NEVER_RAN = Ground.UNSEEN, "it never ran on the samples, so its range is unknown"

    EMBEDDINGS = Ground.RUNTIME, "it gives the embeddings, which the runtime takes as float"
    POSITIONS = Ground.RUNTIME, "it computes from the positions alone, and must be exact at every one"
    HALF_PORT = Ground.RUNTIME, "it converts a port that the runtime takes as float16"
    CACHE = Ground.RUNTIME, "it writes a cache, and has the cache's type"

    INDEX = Ground.EXACTNESS, "its values become indices, which rounding would change"
    LARGE_IDS = Ground.EXACTNESS, "it carries more whole numbers to an output than the integer type has values"

    LOOP_COUNTER = Ground.ACCURACY, "it decides when a loop ends, which rounding could change or prevent"
    GROWING_CELL = Ground.ACCURACY, "it carries a recurrent cell, which grows too large for 8 bits"
    NORMALIZATION = Ground.ACCURACY, "it is part of a normalization, whose variance 8 bits cannot carry"
    ATTENTION = Ground.ACCURACY, "it is part of an attention, whose scores 8 bits cannot carry"
    DECODING = Ground.ACCURACY, "it decodes the answers, whose places 8 bits cannot carry"
    MASKED_SOFTMAX = Ground.ACCURACY, "its integer kernel gives some weight to every place that the mask hides"
    LOUD_ACTIVATIONS = Ground.ACCURACY, "a language model's few huge activations leave 8 bits too little for the rest"
    DECODING_HALF = Ground.ACCURACY, "it is the decoder's, whose tokens differ too much in size for one scale of 8 bits"
    LOW_LOGARITHMS = Ground.ACCURACY, "its outputs go below {lowest}, where the integer kernel stops"
    SMALL_VALUES = Ground.ACCURACY, "{kind} needs small values that 8 bits would round away"
    UNEVEN_PARTS = Ground.ACCURACY, "it joins output parts of very different size, which keep their own scales this way"

    COMPARISON = Ground.ECONOMY, "a comparison is simpler in float, and rounds no value across its threshold"
    CAST_TO_FLOAT = Ground.ECONOMY, "it converts to float"
    NARROW_TABLE = Ground.ECONOMY, "only a lookup with float output takes a table of fewer than 8 bits"
    FASTER_IN_FLOAT = Ground.ECONOMY, "XNNPACK takes it only in float, which is much faster"
    BETWEEN_FLOATS = Ground.ECONOMY, "it lies between ops that are wider than int8"

    CAME_QUANTIZED = Ground.WEIGHTS, "its weights came quantized, and stay as they are"
    ONLY_8_BITS = Ground.WEIGHTS, "only convolutions, dense layers and lookups take weights of fewer than 8 bits"
    DEPTHWISE_LAYER = Ground.WEIGHTS, "fewer bits would ruin a depthwise layer for little saving"
    FIRST_LAYER = Ground.WEIGHTS, "fewer bits would ruin the first layer for little saving"
    SLOWER_WHEN_NARROW = Ground.WEIGHTS, "fewer bits would make it several times slower for little saving"
    CHANGE_OF_BASIS = Ground.WEIGHTS, "fewer bits would ruin a layer that only mixes the next one's input"
    TARGET_REFUSES_WEIGHTS = Ground.WEIGHTS, "{refusal}"
    NO_DYNAMIC_KERNEL = Ground.WEIGHTS, "{runtime} has no correct dynamic kernel for it"
    UNEVEN_BLOCKS = Ground.WEIGHTS, "its rows of {width} weights do not divide into even blocks of {block_size}"
    TOO_SMALL_FOR_BLOCKS = Ground.WEIGHTS, "blocks need at least {outputs} outputs and {inputs} inputs"
    SPLIT_BYTES = Ground.WEIGHTS, "its rows of {width} weights do not fill whole bytes at {bits} bits"
    BEYOND_FLOAT16 = Ground.WEIGHTS, "its weights exceed the range of float16"
    NO_FLOAT16 = Ground.WEIGHTS, "{runtime} cannot read float16"

    def __init__(self, ground: Ground, template: str) -> None:
        self.ground = ground
        self.template = template


# Another target would have done what was asked.
TARGET_LACKS = (Reason.TARGET_REFUSES_OP, Reason.TARGET_REFUSES_WEIGHTS, Reason.NO_DYNAMIC_KERNEL, Reason.NO_FLOAT16)


@dataclass(frozen=True)
class Cause:
    """A reason, with its message for one op."""

    reason: Reason
    message: str


def because(reason: Reason, **details: object) -> Cause:
    return Cause(reason, reason.template.format(**details))
