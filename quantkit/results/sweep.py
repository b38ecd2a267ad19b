"""What sweep returns."""

import mmap
from dataclasses import dataclass, field

from quantkit.errors import Notice, QuantkitError, listed
from quantkit.files import PathLike
from quantkit.results.base import Warned
from quantkit.results.comparison import Measure, Metric
from quantkit.results.folder import write_folder
from quantkit.results.model import QuantizedModel


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """The float model, or one quantized form of it."""

    name: str
    """float, or the scheme with any narrower width and block size, such as dynamic-w4-b32."""
    flags: str = ""
    """With these and the sweep's other flags, `quantkit quantize` makes the same file."""
    file: str = ""
    """Its name in the folder that the sweep is saved to. The float model is not copied there."""
    recipe_file: str = ""
    """That of its recipe."""
    size_bytes: int
    """Of the file. For ethos-u, it is the one that Vela compiles from it."""
    ram_bytes: int | None
    """As the sweep's `ram_by` says. None for a float model that the target cannot run."""
    latency_ms: float | None
    """Of one call, or of a language model's token, on one thread of this computer. None if it could not be timed."""
    latency_low_ms: float | None
    """That, less its standard error over the turns of the timing."""
    latency_high_ms: float | None
    """That, plus its standard error. Rows whose spans overlap count as equally fast."""
    cycles: int | None = None
    """For ethos-u: Vela's estimate of the NPU's cycles."""
    estimated_time: float
    """Its time on the target over the float model's, estimated from its arithmetic."""
    int8_work: float | None
    """The percentage of the multiplications that have 8-bit inputs."""
    score: Metric | None = None
    """Top-1, mAP or the `metric`, with the interval of its change. None without labels or a `metric`."""
    measure: Measure | None = None
    """The task's own measure against the float model, with its interval."""
    closeness_db: float | None = None
    """The worst of the task's measures on the scale of the SQNR, where 25 is close and 15 is damaged."""
    verdict: str = ""
    """By the task's measures: close, noisy, damaged or unsure. It is empty for the float model."""
    budgets: str = ""
    """met, missed, or unsure when they seem met but the samples are too few to tell. A damaged file misses."""
    missed: tuple[str, ...] = ()
    """A sentence for each budget that it misses."""
    unbeaten: bool = False
    """Whether it is undamaged, and no other row beats it."""
    beaten_by: tuple[str, ...] = ()
    """The rows that are better in size, RAM, speed or accuracy, and worse in none."""
    notes: tuple[str, ...] = ()
    """How the file differs from what its name says, as sentences."""
    model: QuantizedModel | None = field(default=None, repr=False)
    """What `quantize` would return. None for the float model."""


@dataclass(frozen=True)
class MissingRow:
    """A form that has no file."""

    name: str
    """As for a row."""
    reason: str
    """Why, in words."""
    failed: bool = False
    """Whether it was tried and went wrong. Otherwise the target cannot run it, or it was not worth making."""


@dataclass(frozen=True)
class Processor:
    """The one that the latencies were measured on, held against a phone's."""

    architecture: str
    """Such as x86_64 or aarch64."""
    has: tuple[str, ...]
    """Of integer dot products and float16 arithmetic."""
    lacks: tuple[str, ...]
    """The others. Both are empty if that is not known."""
    meaning: str
    """What follows for the latencies, in words."""


@dataclass(frozen=True, kw_only=True)
class Sweep(Warned):
    """Each form of a model that its target runs, and the one to take."""

    rows: tuple[SweepRow, ...]
    """The float model's comes first."""
    missing: tuple[MissingRow, ...]
    """The forms that were skipped, or failed."""
    recommended: str | None
    """The name of a row. None if no quantized file is undamaged and within the budgets, which exits with 1."""
    summary: str
    """Why that one, or what the nearest misses."""
    target: str
    """Its name."""
    ram_by: str
    """arena for Micro's measured arena. Otherwise an estimate from the graph: tensors for the weights as kernels hold
    them plus the activations at their peak, or activations for those alone, where the weights stay in flash."""
    speed_by: str
    """What the rows' speeds are compared by: latency, cycles, or estimate for `estimated_time`."""
    checked_on: str
    """validation, held-out for samples that were set aside, or calibration if none could be."""
    checked_samples: int
    """How many samples each row was measured on."""
    processor: Processor
    """This computer's."""
    notes: tuple[str, ...] = ()
    """What was settled in reading the model and the samples, as sentences."""
    warnings: tuple[Notice, ...]
    """The sweep's own, those that all rows share, and the recommended row's. Each row's model has all of its own."""

    @property
    def best(self) -> QuantizedModel | None:
        """The recommended row's model."""
        return self.row(self.recommended).model if self.recommended else None

    def row(self, name: str) -> SweepRow:
        """The row of this name."""
        for row in self.rows:
            if row.name == name:
                return row
        names = [row.name for row in self.rows]
        raise QuantkitError(f"The sweep has no row {name}. It has {listed(names, len(names))}.")

    def save(self, folder: PathLike) -> None:
        """Write each quantized file and its recipe: all, or none. It replaces only files that a sweep wrote."""
        files: dict[str, bytes | mmap.mmap] = {}
        for row in self.rows:
            if row.model:
                files |= {row.file: row.model._content, row.recipe_file: row.model.recipe.to_toml().encode()}
        write_folder(folder, files)
