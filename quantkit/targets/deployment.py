"""What a run found out about the result on its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuOp:
    type: str
    name: str
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A field is None where it does not apply to the target, or its tool is not installed."""

    verified_on: str | None = None
    """The runtime that ran the result."""
    unaccelerated: tuple[CpuOp, ...] | None = None
    """The ops outside XNNPACK for litert, and those that Vela leaves on the CPU for ethos-u."""
    ops_to_register: tuple[str, ...] | None = None
    """The op types for Micro's resolver; for ethos-u, those of the file that Vela compiles."""
    arena_bytes: int | None = None
    """Micro's arena on this computer. A device's pointers and kernels make it differ a little."""
