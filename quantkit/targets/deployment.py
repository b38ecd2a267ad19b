"""What a run finds out about the result on its target."""

from dataclasses import dataclass, field
from typing import Any

from quantkit.errors import Notice
from quantkit.graph.model import Model
from quantkit.runtime.program import Program, Sample
from quantkit.runtime.runner import Runner


@dataclass(frozen=True)
class CpuOp:
    """An op that the target's accelerator or delegate does not take."""

    type: str
    name: str
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class VelaFigures:
    """What Arm's compiler says of the file that it made for an Ethos-U NPU."""

    sram_bytes: int
    """The activations and the NPU's working memory. If `arena_memory` is not SRAM, this is only the NPU's cache."""
    dram_bytes: int
    """The weights and activations that the memory mode puts in DRAM."""
    flash_bytes: int
    """The weights that it puts in flash."""
    file_bytes: int
    """The size of the compiled file, which also holds the NPU's commands."""
    cycles: int
    """Its estimate for one call. The ops on the CPU are not counted."""
    clock_mhz: float
    """The NPU's clock in that system configuration."""
    system_config: str
    """The one that was given, or else Vela's default for the NPU."""
    memory_mode: str
    """The one that was given, or else Vela's default for the NPU."""
    arena_memory: str
    """Where that mode expects Micro's arena, such as SRAM or DRAM."""
    flags: str = ""
    """What Vela must also be given to keep to `max_ram`. All the figures above are with these."""
    usual_arena_bytes: int = 0
    """With `flags`: the arena without them."""
    usual_cycles: int = 0
    """With `flags`: the cycles without them."""

    @property
    def milliseconds(self) -> float:
        """Those cycles at that clock."""
        return self.cycles / self.clock_mhz / 1e3


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A field is None where it does not apply to the target, or its tool is not installed."""

    verified_on: str | None = None
    """The runtime that ran the result."""
    kernel_sets: tuple[str, ...] | None = None
    """The sets of CPU kernels that ran it: xnnpack, and builtin for those that serve without XNNPACK."""
    xnnpack_only: tuple[str, ...] | None = None
    """The signatures that were not run on the builtin kernels, since each call would take them many seconds."""
    unaccelerated: tuple[CpuOp, ...] | None = None
    """The ops that the accelerator leaves on the CPU; for litert, the ops outside XNNPACK."""
    ops_to_register: tuple[str, ...] | None = None
    """The op types for Micro's resolver; for ethos-u, those of the file that Vela compiles."""
    arena_bytes: int | None = None
    """Micro's arena on this computer. A device's pointers and kernels make it differ a little. For ethos-u, it is
    that of the file that Vela compiles."""
    uncompiled_arena_bytes: int | None = None
    """For ethos-u: the arena of the result itself, on the CPU alone."""
    arena_estimated: bool | None = None
    """For ethos-u: whether Micro could not load that file here, so that its share of the arena is an estimate."""
    vela: VelaFigures | None = None
    """For ethos-u: the compiler's own figures."""
    accelerator: str | None = None
    """The accelerator that `unaccelerated` and `partitions` describe, such as ethos-u55-128."""
    partitions: int | None = None
    """How many separate runs of ops the accelerator gets. Each costs a hand-over from the CPU and back."""


@dataclass(frozen=True)
class TrialRun:
    """A finished model, for its target to examine."""

    runner: Runner
    program: Program
    """The file, on the runtime that ran it. That is litert if the target's own is not installed."""
    graph: Model
    sample: Sample | None
    """One that it ran on; None if it could not be run."""
    max_ram: int | None = None
    """A compiler is asked to keep to this."""

    def facts_from(self, runtime: str) -> dict[str, Any]:
        """What that runtime's engine says of the loaded model. Empty unless the model ran there."""
        if self.sample is None or self.program.runtime != runtime:
            return {}
        facts: dict[str, Any] = self.runner.ask("describe", [self.program], self.sample.message)
        return facts


@dataclass(frozen=True)
class Examination:
    """What a target makes of a trial. The verifier fills in where the result ran."""

    deployment: Deployment = field(default_factory=Deployment)
    warnings: tuple[Notice, ...] = ()
