"""The arena that TFLite Micro needs for a file that Vela compiled.

Vela's figure for SRAM is not that arena. It leaves out Micro's records and the scratch buffers of the CPU's kernels,
and in a memory mode with dedicated SRAM it describes only the NPU's cache.
"""

from dataclasses import replace

from quantkit.formats.c_arena import estimate_arena
from quantkit.formats.compiled import planned_bytes, with_idle_op
from quantkit.formats.programs import source_program
from quantkit.formats.source import open_source
from quantkit.graph.memory import aligned
from quantkit.graph.model import Model, Op
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Runner
from quantkit.targets.runtimes import find_runtime
from quantkit.targets.vela import NPU_OP, Compiled

# The NPU's kernel keeps a small record and the handles of two lists, with 8 bytes in each for each of its tensors.
_KERNEL_RECORD_BYTES = 64
_LIST_ENTRY_BYTES = 8


def measured_arena(compiled: Compiled, runner: Runner) -> int | None:
    """None if Micro is not installed, or lacks a custom op that stays on the CPU."""
    python = find_runtime("micro", runner.runtime_python)
    if python is None or any(op.kind == "CUSTOM" and op.type != NPU_OP for op in compiled.model.ops()):
        return None
    # Micro on a computer has no kernel for the NPU.
    source = open_source(with_idle_op(compiled.content, NPU_OP))
    program = replace(source_program(source, compiled.model, runner), runtime="micro", python=python)
    # With no calls, the model is only loaded.
    loaded: int | None = runner.ask("describe", [program], Sample(()).message)["arena_bytes"]
    return loaded and loaded + _kernel_bytes(compiled.model)


def estimated_arena(compiled: Compiled) -> int:
    """Vela's plan, and a generous estimate of what Micro adds for the ops on the CPU."""
    model = compiled.model
    on_cpu = [
        replace(subgraph, inputs=[], outputs=[], ops=[op for op in subgraph.ops if op.type != NPU_OP])
        for subgraph in model.subgraphs
    ]
    return planned_bytes(compiled.content, model) + estimate_arena(Model(on_cpu)) + _kernel_bytes(model)


def _kernel_bytes(model: Model) -> int:
    def needs(op: Op) -> int:
        return _KERNEL_RECORD_BYTES + 2 * aligned(_LIST_ENTRY_BYTES * (len(op.inputs) + len(op.outputs)))

    return sum(needs(op) for op in model.ops() if op.type == NPU_OP)
