"""Prints what the application must know of its target."""

from quantkit.cli.terminal import show, show_table
from quantkit.errors import listed
from quantkit.formats.c_resolver import resolver_lines
from quantkit.report.tables import kinds
from quantkit.targets.deployment import Deployment


def show_deployment(deployment: Deployment) -> None:
    """Print each of the findings that the target gave."""
    if deployment.kernel_sets:
        _show_kernel_sets(deployment.kernel_sets, deployment.xnnpack_only or ())
    if deployment.accelerator:
        _show_placement(deployment)
    elif deployment.unaccelerated:
        show(f"Outside XNNPACK, on slower kernels: {kinds(deployment.unaccelerated)}.")
    if deployment.arena_bytes:
        where = "on this computer, before compiling" if deployment.accelerator else "on this computer"
        show(f"Arena: {deployment.arena_bytes} bytes {where}. Leave room for the device's own kernels.")
    if deployment.ops_to_register:
        show("Register these ops for the compiled file:" if deployment.accelerator else "Register these ops:")
        for line in resolver_lines(deployment.ops_to_register):
            show(f"  {line}")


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
        show_table(("On the CPU", "Name", "Because"), [(op.type, op.name, op.reason) for op in on_cpu])


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' if count > 1 else ''}"
