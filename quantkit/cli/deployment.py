"""What the application must know of its target."""

from collections import Counter

from quantkit.cli.terminal import show, show_table
from quantkit.errors import listed
from quantkit.formats.c_array import resolver_lines
from quantkit.targets.catalog import TARGETS
from quantkit.targets.deployment import Deployment
from quantkit.targets.vela import ACCELERATOR


def show_deployment(deployment: Deployment, target: str) -> None:
    left, has_npu = deployment.unaccelerated, TARGETS[target].npu_ops
    if left is not None and has_npu:
        show(f"Vela, for an {ACCELERATOR}, leaves {len(left) or 'no'} op{'s' * (len(left) > 1)} on the CPU.")
        if left:
            show_table(("On the CPU", "Name", "Because"), [(op.type, op.name, op.reason) for op in left])
    elif left:
        counts = Counter(op.type for op in left).most_common()
        show(f"Outside XNNPACK, on slower kernels: {listed(f'{count} {kind}' for kind, count in counts)}.")
    if deployment.arena_bytes:
        show(f"Arena: {deployment.arena_bytes} bytes on this computer. Leave room for the device's own kernels.")
    if deployment.ops_to_register:
        show(f"Register these ops{' for the file that Vela compiles' if has_npu else ''}:")
        for line in resolver_lines(deployment.ops_to_register):
            show(f"  {line}")
