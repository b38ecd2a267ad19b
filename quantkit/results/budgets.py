"""How a model stands against the device's RAM and flash."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Saving:
    """One step towards the budgets. A saving is negative where the step added bytes."""

    step: str
    """order, memory plan, pieces, stripes, names, bias scales, compiler or narrow weights."""
    detail: str
    """What it did, or why it did nothing, in words."""
    ram_bytes: int | None = None
    """What it took off the arena. None if that was not measured."""
    size_bytes: int = 0
    """What it took off the file."""
    added_work: float = 0.0
    """In percent: multiply-adds, with the writing of values and the starting of ops counted as such. For the compiler,
    it is the NPU's cycles."""
    lost_db: float | None = None
    """How much it raised the error by the task's measures. None for a step that changes no output."""


@dataclass(frozen=True, kw_only=True)
class Budgets:
    """What `max_ram` and `max_size` asked for, and what was done to meet them."""

    max_ram: int | None
    """In bytes, as all these are."""
    max_size: int | None
    """For a bundle, it is for the whole file."""
    ram_bytes: int | None
    """The arena, as measured on Micro. None if there was no `max_ram`."""
    size_bytes: int
    """The file. For ethos-u, it is the one that Vela compiles. For a bundle, it allows 16 KiB of padding for each
    model, and so is a little more than the file has."""
    met: bool
    """Whether both are. If not, the result is the nearest model, and the command exits with 1."""
    limit: str
    """For each budget that was missed, what stands in its way, in sentences. Otherwise it is empty."""
    steps: tuple[Saving, ...]
    """Those that were tried. It is empty if the model met the budgets as it was."""
