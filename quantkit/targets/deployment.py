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
    """Micro's arena on this computer. A device's pointers and kernels make it differ a little."""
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
