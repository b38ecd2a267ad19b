"""Prints what the application must know of its target."""

from quantkit.cli.terminal import show, show_table
from quantkit.errors import listed
from quantkit.formats.c_resolver import resolver_lines
from quantkit.report import costs
from quantkit.report.findings import device_of
from quantkit.report.tables import kinds
from quantkit.results.footprint import Peak
from quantkit.results.model import QuantizedModel
from quantkit.targets.deployment import Deployment, VelaFigures


def show_deployment(result: QuantizedModel) -> None:
    """Print each of the findings that the target gave."""
    deployment = result.deployment
    device = device_of(result)
    if deployment.kernel_sets:
        _show_kernel_sets(deployment.kernel_sets, deployment.xnnpack_only or ())
    if deployment.accelerator:
        _show_placement(deployment)
    elif deployment.unaccelerated:
        show(f"Outside XNNPACK, on slower kernels: {kinds(deployment.unaccelerated)}.")
    if deployment.vela:
        _show_compiled(deployment, deployment.vela)
    elif deployment.arena_bytes:
        where = "on this computer, before compiling" if deployment.accelerator else "on this computer"
        show(f"Arena: {deployment.arena_bytes} bytes {where}. Leave room for the device's own kernels.")
    # A compiler lays the memory out anew, so the peak of this file would say little.
    if device and not deployment.vela:
        _show_arena_parts(result)
    if device and device.suggests_max_ram:
        show("--max-ram can lower the arena.")
    if deployment.ops_to_register:
        show("Register these ops for the compiled file:" if deployment.accelerator else "Register these ops:")
        for line in resolver_lines(deployment.ops_to_register):
            show(f"  {line}")


def show_peak(peak: Peak) -> None:
    show(costs.peak_heading(peak))
    show_table(costs.PEAK_HEADERS, costs.peak_rows(peak), numeric=[3], name=4)


def _show_arena_parts(result: QuantizedModel) -> None:
    if result.footprint.peak is None:
        return
    show_peak(result.footprint.peak)
    if rest := costs.beyond_peak(result.footprint, result.deployment.arena_bytes):
        show(rest)


def _show_kernel_sets(names: tuple[str, ...], too_slow: tuple[str, ...]) -> None:
    sentence = "Verified with and without XNNPACK." if "builtin" in names else "Verified only with XNNPACK."
    if too_slow:
        sentence += f" The builtin kernels are too slow to try {listed(name or 'this model' for name in too_slow)}."
    show(sentence)


def _show_placement(deployment: Deployment) -> None:
    on_cpu = deployment.unaccelerated or ()
    sentence = f"{deployment.accelerator} leaves {_counted(len(on_cpu), 'op')} on the CPU"
    if deployment.partitions is not None:
        sentence += f", and runs {_counted(deployment.partitions, 'partition')}"
    show(f"{sentence}.")
    if on_cpu:
        show_table(("On the CPU", "Name", "Because"), [(op.type, op.name, op.reason) for op in on_cpu], name=1)


def _show_compiled(deployment: Deployment, vela: VelaFigures) -> None:
    memories = {"SRAM": vela.sram_bytes, "DRAM": vela.dram_bytes, "flash": vela.flash_bytes}
    used = ", ".join(f"{count} bytes of {memory}" for memory, count in memories.items() if count)
    show(f"Vela, for {vela.system_config} with {vela.memory_mode}:")
    show(f"  Memory: {used or 'none'}. The compiled file has {vela.file_bytes} bytes.")
    time = f"about {vela.cycles:,} cycles, or {vela.milliseconds:.3g} ms at {vela.clock_mhz:g} MHz"
    show(f"  Time: {time}{', plus the ops on the CPU' if deployment.unaccelerated else ''}.")
    found = "ESTIMATED, since Micro could not load it" if deployment.arena_estimated else "measured on this computer"
    show(f"Arena: {deployment.arena_bytes} bytes of {vela.arena_memory} for the compiled file.")
    show(f"That is Vela's memory plan and what Micro adds, {found}.")
    if vela.arena_memory != "SRAM" and vela.sram_bytes:
        show(f"The NPU's driver also needs those {vela.sram_bytes} bytes of SRAM, as its fast memory.")


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' if count > 1 else ''}"
