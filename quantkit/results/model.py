"""What quantize and inspect return."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantkit.errors import Kind, Notice
from quantkit.files import PathLike, replacing
from quantkit.passes.ending import CutOff
from quantkit.passes.splitting import SplitOutput
from quantkit.recipe import Recipe
from quantkit.results.base import Result, Warned
from quantkit.results.budgets import Budgets
from quantkit.results.comparison import Comparison, Measure
from quantkit.results.firmware import CArray, Firmware
from quantkit.results.footprint import Footprint
from quantkit.targets.deployment import Deployment

_WRITE_BYTES = 1 << 24
# In percent of the multiplications. A rescue that leaves fewer in integers has changed what kind of model it is.
MOSTLY_INTEGER = 50.0


@dataclass(frozen=True)
class PortInfo:
    """An input or output. If it has a scale, real = scale * (stored - zero_point)."""

    name: str
    """The signature's name for it, or else the tensor's."""
    signature: str | None
    """None in a file that has no signatures."""
    dtype: str
    """As numpy names it."""
    shape: tuple[int, ...]
    """With -1 for each axis that may change."""
    scale: float | None
    """None if it is not quantized."""
    zero_point: int | None
    """None if it is not quantized."""


@dataclass(frozen=True)
class OpInfo:
    """One op, and how it runs."""

    at: str
    """Its address in the source file, which a recipe's rules can use."""
    type: str
    """The builtin's name, such as CONV_2D, or a custom op's code."""
    name: str
    """That of its first output."""
    precision: str
    """float, or the name of a scheme."""
    weight_bits: int | None
    """None if it has no weights, or they are float32."""
    reason: str
    """Why it is not as asked; empty if it is."""
    scale: float | None
    """Of its first output."""
    zero_point: int | None
    """Of its first output."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    """Of the inputs that are no weights or other constants, as the file stores them."""
    output_shapes: tuple[tuple[int, ...], ...] = ()
    """As the file stores them."""
    weight_bytes: int = 0
    """The constants that it reads, as they are stored, also behind a DEQUANTIZE. Shared ones count for each reader."""
    multiply_adds: int = 0
    """Of one run, if it is a layer or a product of matrices."""
    live_bytes: int | None = None
    """The activations that are alive while it runs. Only `inspect` gives it, since a budget may reorder the ops."""


@dataclass(frozen=True)
class Skipped:
    """Something that an accuracy technique left out."""

    reason: str
    """Why, in words."""
    at: tuple[str, ...] = ()
    """The addresses of the ops; empty if the technique could not be applied at all."""
    what: str = ""
    """What it left out, in words, if that is no set of ops."""

    @property
    def subject(self) -> str:
        """What it left out, for a sentence."""
        return self.what or f"{len(self.at) or 'all'} op(s)"


@dataclass(frozen=True)
class Step:
    """An accuracy technique, and what it did to the error on held-out samples."""

    name: str
    """The technique."""
    kept: bool
    """Whether the result has it."""
    gain_db: float
    """How much it lowered the mean error by the task's measures; negative if it raised that."""
    skipped: tuple[Skipped, ...] = ()
    """The layers that it could not treat."""

    @property
    def outcome(self) -> str:
        """Whether it was kept, and what it left out, in words."""
        notes = [f"left out {part.subject}, since {part.reason}" for part in self.skipped]
        kept = "kept" if self.gain_db >= 0 else "kept, as it usually helps"
        return "; ".join([kept if self.kept else "dropped", *notes])


@dataclass(frozen=True, kw_only=True)
class Region:
    """Neighbouring ops that the rescue gave a higher precision."""

    at: tuple[str, ...]
    """Their addresses."""
    name: str
    """Of the first."""
    precisions: tuple[str, ...]
    """What they have now."""
    gain_db: float
    """An estimate of how far the task's worst measure would fall without this region, with the others kept."""
    added_bytes: int
    """An estimate, from the widths of its weights and the casts that it adds."""
    added_time: float
    """An estimate in percent of the time before the rescue, from its arithmetic and those casts."""

    @property
    def effect(self) -> str:
        return f"{self.gain_db:+.1f} dB for about {self.added_bytes:+,} bytes and {self.added_time:+.0f}% time"


@dataclass(frozen=True, kw_only=True)
class Rescue:
    """What was raised in a model that fell short. Its figures are from the samples that were set aside."""

    goal_db: float
    """By the task's measures: 20, or 25 for a model that had a wide region anyway."""
    before_db: float
    """The SQNR without the rescue."""
    after_db: float
    """The SQNR with it, as in the comparison."""
    before: Measure
    """The task's worst measure without the rescue. For a plain signal, its name is sqnr and its unit dB."""
    regions: tuple[Region, ...]
    """Empty if no region was worth its cost."""
    scheme: str
    """dynamic, if that scheme gave a better file than any regions did. Otherwise it is empty."""
    integer_work: float | None
    """The percentage of the multiplications whose activations stay integers from layer to layer."""
    widened_io: bool
    """Whether the inputs and outputs became int16, since 8 bits could not carry them."""
    limit: str
    """What kept it from the goal; empty if that was reached."""

    @property
    def warnings(self) -> list[Notice]:
        found = []
        if self.widened_io:
            text = (
                "The inputs and outputs are INT16, since 8 bits ruined the model. The application must use that "
                "type. --io int8 keeps them 8-bit."
            )
            found.append(Notice(Kind.INTERFACE, text))
        if self.scheme:
            text = (
                "The result is a DYNAMIC-RANGE model, with integer weights and float activations. Most layers could "
                "not keep int8 activations, and this gave the better file. It needs a processor with float "
                "arithmetic."
            )
            found.append(Notice(Kind.PRECISION, text))
        if self.limit:
            found.append(Notice(Kind.SEARCH, f"The rescue fell short of its goal. {self.limit}"))
        return found


@dataclass(frozen=True, kw_only=True)
class CacheInfo:
    """A language model's caches of keys and values."""

    dtype: str
    """As numpy names it."""
    tokens: int
    """How many they hold when full. If the application chooses that, the figures are for this many."""
    size_bytes: int
    """Of them all, when full."""
    float_bytes: int
    """The same in the source file."""
    slowdown: float | None = None
    """With `cache`: the time for a token on this computer, over that of the same model without it."""

    @property
    def is_slower(self) -> bool:
        """Whether `cache` made decoding slower, by more than two timings differ by chance."""
        return self.slowdown is not None and self.slowdown > 1.05


@dataclass(frozen=True, kw_only=True)
class QuantizedModel(Warned):
    """A verified model."""

    size_bytes: int
    """Of the quantized file."""
    float_bytes: int
    """Of the source file."""
    inputs: tuple[PortInfo, ...]
    """Of every signature."""
    outputs: tuple[PortInfo, ...]
    """Of every signature."""
    cut_off: tuple[CutOff, ...] = ()
    """What `cut_at` left out, and the application must compute."""
    split_outputs: tuple[SplitOutput, ...] = ()
    """The float model's outputs that `split_outputs` made several of, and how to join each again."""
    ops: tuple[OpInfo, ...] = field(repr=False)
    """Each op that had float inputs or outputs, with what became of it."""
    footprint: Footprint = field(repr=False)
    """The totals and the peak of RAM, of the file as it is written."""
    int8_work: float | None = None
    """The percentage of the multiplications in layers and matrix products that have 8-bit inputs."""
    cache: CacheInfo | None = None
    """For a language model."""
    samples: int
    """How many were read."""
    samples_available: int | None
    """How many there were, if that is known."""
    notes: tuple[str, ...] = ()
    """What was taken from the model's metadata or from a data.yaml, and which rewrites were left out, as sentences."""
    steps: tuple[Step, ...]
    """The accuracy techniques, in the order that they were tried."""
    rescue: Rescue | None = None
    """None if the model needed none, or if it was not allowed."""
    rescue_skipped: str = ""
    """For a damaged model that had no rescue: why not."""
    comparison: Comparison | None
    """On the samples that were set aside; None if there were no samples."""
    damaged: bool = False
    """Whether that comparison, or that of any model of a bundle, found damage. The command then exits with 1."""
    deployment: Deployment
    """What the application must know of its target."""
    budgets: Budgets | None = None
    """How it stands against `max_ram` and `max_size`, and what was done to meet them. None if neither was given."""
    warnings: tuple[Notice, ...]
    """Each is also issued as a QuantkitWarning."""
    recipe: Recipe
    """Given the same model and samples, it makes the same bytes."""
    members: Mapping[str, "QuantizedModel"] = field(default_factory=dict, repr=False)
    """For a bundle of several models, each quantized one by name. The sizes and warnings above are then the whole
    bundle's, and the other fields are those of the first."""
    _content: bytes | mmap.mmap = field(repr=False, compare=False)
    _plain: bytes | None = field(default=None, repr=False, compare=False)
    """The same model before it was fitted to the device, if that changed it. Its layers are whole and have names."""
    _firmware: Firmware = field(default_factory=Firmware, repr=False, compare=False)

    def to_bytes(self) -> bytes:
        """The file's content."""
        return self._content[:]

    def save(self, path: PathLike) -> None:
        """Write the file whole, or leave what was there."""
        with replacing(path) as file:
            for start in range(0, len(self._content), _WRITE_BYTES):
                file.write(self._content[start : start + _WRITE_BYTES])

    def save_c_array(self, path: PathLike) -> CArray:
        """Write an aligned C source and its header. `kws.c` defines `kws_data` and `kws_size`.

        The header also has the inputs, the outputs, the arena, the ops, the class names and a self-test, for which the
        model is run. It replaces only one of our own.
        """
        return self._firmware.write(self._content, path, self.deployment)


@dataclass(frozen=True, kw_only=True)
class Inspection(Result):
    """What is in a model file, found without running it."""

    size_bytes: int
    """Of the file."""
    inputs: tuple[PortInfo, ...]
    """Of every signature."""
    outputs: tuple[PortInfo, ...]
    """Of every signature."""
    ops: tuple[OpInfo, ...] = field(repr=False)
    """As they are in the file."""
    footprint: Footprint = field(repr=False)
    """Their totals, and the peak of RAM."""
    would_stay_float: tuple[OpInfo, ...]
    """Judged from the graph alone. Samples can add to these."""
    metadata: tuple[str, ...]
    """The names of its metadata entries."""
    attachments: tuple[str, ...]
    """The names of the files appended to it."""
    members: Mapping[str, "Inspection"] = field(default_factory=dict, repr=False)
    """For a bundle of several models, each by name. The fields above, but for the size, are those of the first."""
