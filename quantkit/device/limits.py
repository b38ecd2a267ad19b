"""Says which budgets a model misses and what stands in their way, or why one cannot be measured."""

from quantkit.device.budgets import Fit
from quantkit.device.windows import window_of
from quantkit.errors import QuantkitError, listed
from quantkit.formats.exporter import buffer_bytes
from quantkit.graph.memory import alive_at, needed_bytes, ram_bytes
from quantkit.graph.model import Model, Tensor
from quantkit.graph.names import short_name
from quantkit.plan.advice import Adviser, Remedy
from quantkit.runtime.runner import Runner
from quantkit.targets import vela
from quantkit.targets.micro_ops import CUSTOM_OPS
from quantkit.targets.runtimes import find_runtime, install_hint
from quantkit.targets.target import Target

_NAME_LETTERS = 40


def check_measurable(model: Model, target: Target, runner: Runner) -> None:
    """A budget of RAM is never judged by an estimate."""
    if not (target.plans_arena or target.compiles):
        raise QuantkitError(
            f"--max-ram limits the arena of TFLite Micro, which cannot be measured for {target.name}. Add --target "
            "micro or --target ethos-u. `quantkit inspect` shows the RAM that any model's tensors take."
        )
    if find_runtime(target.runtime, runner.runtime_python) is None or (target.compiles and not vela.is_installed()):
        tools = "TFLite Micro and Vela" if target.compiles else "TFLite Micro"
        raise QuantkitError(
            f"--max-ram needs {tools}, to measure the arena. {install_hint(target.extra or target.runtime)}"
        )
    if lacking := sorted({op.type for op in model.ops() if op.kind == "CUSTOM" and not op.type.startswith(CUSTOM_OPS)}):
        raise QuantkitError(
            f"--max-ram cannot be measured, since the Micro on this computer lacks the custom op(s) {listed(lacking)}. "
            "End the model before them with --cut-at."
        )


def ram_limit(fit: Fit, max_ram: int, adviser: Adviser) -> str:
    arena = fit.after.ram_bytes or 0
    main = fit.after.form.graph.subgraphs[0]
    missed = f"Missed --max-ram {max_ram}: the nearest model needs an arena of {arena:,} bytes."
    for side, tensors in (("input", main.inputs), ("output", main.outputs)):
        if (size := sum(map(ram_bytes, tensors))) > max_ram:
            remedies: list[Remedy] = [f"a model with a smaller {side}", *_narrower(tensors)]
            subject = (
                f"The {side}s {_sized(tensors)} alone take"
                if len(tensors) > 1
                else f"The {side} {_sized(tensors)} alone takes"
            )
            return f"{missed} {subject} {size:,} bytes, which must be in RAM whole.{adviser.advice(*remedies)}"
    if compiled := fit.after.deployment.vela:
        cause = f"Vela's plan takes {compiled.sram_bytes:,} bytes of SRAM even when it is told to save it."
        return f"{missed} {cause}{adviser.advice('a model with smaller layers')}"
    return f"{missed} {_peak(fit.after.form.graph, arena, adviser)}"


def _peak(graph: Model, arena: int, adviser: Adviser) -> str:
    main = graph.subgraphs[0]
    needs = needed_bytes(main)
    place = needs.index(max(needs))
    op = main.ops[place]
    alive = alive_at(main, place)
    subject = f"At its peak, {op.type} {short_name(op.name, _NAME_LETTERS)} needs {needs[place]:,} bytes"
    records = (
        f"The other {arena - needs[place]:,} are Micro's own: its records of {len(list(graph.ops()))} ops and their "
        "channels, any state, and what it needs while it loads them."
    )
    if 2 * needs[place] < arena:
        return f"{subject}. {records}{adviser.advice('a model with fewer ops and channels')}"
    why = (
        "More stripes would add more of those than they save."
        if window_of(op)
        else f"That {op.type} cannot run in stripes."
    )
    advice = adviser.advice(*_narrower(alive), "a model with smaller layers there")
    return f"{subject}, for {_sized(alive)}. {records} {why}{advice}"


def _narrower(tensors: list[Tensor]) -> list[Remedy]:
    """The settings that would give these tensors 8 bits."""
    is_wide = any(tensor.dtype in ("int16", "float32") for tensor in tensors)
    return [{"scheme": "int8", "io": "int8"}] * is_wide


def _sized(tensors: list[Tensor]) -> str:
    return listed((f"{short_name(t.name, _NAME_LETTERS)} ({t.dtype} {list(t.shape)})" for t in tensors), 3)


def size_limit(fit: Fit, max_size: int, size_bytes: int) -> str:
    """`size_bytes` is of the whole file, with the rest of any bundle."""
    missed = f"Missed --max-size {max_size}: the nearest model has {size_bytes} bytes."
    if fit.after.deployment.vela:
        return f"{missed} That is the file as Vela compiles it."
    weights = buffer_bytes(fit.after.form.graph)
    return f"{missed} Its weights and biases take {weights:,} of them."
