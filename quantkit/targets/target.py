"""What a target tells the rest of quantkit: the forms that it runs, its rewrites, its limits and how to verify."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from quantkit.errors import Kind, Notice
from quantkit.graph.functions import FUNCTION
from quantkit.graph.model import Edges, Model, Op
from quantkit.graph.rewriting import RewriteRule
from quantkit.ops.layers import Granularity, Layer, WeightFormat, support_of
from quantkit.ops.releases import Release, highest_version
from quantkit.ops.spec import Support
from quantkit.ops.table import CAST_FROM_INT8, TABLE
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner
from quantkit.targets.deployment import Examination, TrialRun
from quantkit.targets.runtimes import find_runtime, install_hint
from quantkit.targets.stacks import stack_update

# Float is priced as on processors with integer dot products. XNNPACK takes no int16 op, and the builtin kernels took
# 17 to 26 times its int8 time on seven CNNs.
_LITERT_TIME = {"int8": 1.0, "dynamic": 1.3, "float": 2.0, "int16": 20.0}
# An NPU takes two passes for 16 bits.
_NPU_TIME = {"int8": 1.0, "int16": 2.0, "float": 2.0}


def on_installed_runtime(target: "Target", runner: Runner, program: Program) -> tuple[Program, list[Notice]]:
    """Move the program to the target's runtime. If that is not installed, it stays on LiteRT, with a warning."""
    python = find_runtime(target.runtime, runner.runtime_python)
    if python is None:
        hint = install_hint(target.extra or target.runtime)
        text = f"The result was run on litert, NOT ON {target.runtime}, which is not installed. {hint}"
        return program, [Notice(Kind.NOT_CHECKED, text)]
    return replace(program, runtime=target.runtime, python=python), []


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """A runtime or device. The defaults describe one that runs all that the op table lists for its runtime.

    A refusal is a reason for the user to read, such as "its compiler fails on it". An empty one means yes.
    """

    name: str
    runtime: str
    """The column of the op table that applies: litert, tflite-runtime or micro."""

    # The forms that it runs.

    precisions: tuple[str, ...] = ("float", "int8", "int16")
    """The activation types that it is meant to compute in. A scheme that uses another is refused."""
    weight_bits: tuple[int, ...] = (8, 4, 2)
    """The widths that its tools accept, whatever the kernels could run."""
    table_bits: tuple[int, ...] = ()
    """The widths that it stores as indices into a table of 8-bit values, which it expands for each call."""
    op_limits: Callable[[Op, str], str] = lambda op, dtype: ""
    """Refuses a float op as int8 or int16, although the op table allows it."""
    weight_limits: Callable[[Layer, str, WeightFormat], str] = lambda layer, precision, form: ""
    """Refuses a form of weights at a precision (a scheme's name), although the op table allows it."""
    emulates: Callable[[Layer, str, WeightFormat], bool] = lambda layer, precision, form: False
    """Allows a form of weights that the op table does not, because a rule builds it from other ops."""

    # What runs well.

    prefers_integers: bool = False
    """Whether inputs and outputs default to integers, and every op that can be integer is."""
    faster_in_float: Collection[str] = ()
    """The ops whose int8 kernel is so slow that the float kernel and two casts beat it."""
    slow_when_narrow: Callable[[Layer, str], bool] = lambda layer, precision: False
    """Whether a layer at a precision (a scheme's name) runs several times slower with fewer than 8 bits."""
    expands_weights_once: bool = True
    """Whether narrow weights of a float op are expanded at load, and so cost no time in each call."""
    accelerated: Mapping[str, Collection[str]] | None = None
    """If it has an accelerator: by activation type, the ops that it takes when their shapes allow."""
    compiled_away: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By activation type, those of them that its runtime lacks. Its compiler takes them out of the file."""

    integer_composites: Collection[str] = ()
    """The names of the composites that it computes whole, between integer ports."""
    decoder_scheme: str = ""
    """What a language model gets in place of int8, which would ruin it."""

    # What an op costs.
    cpu_time: Mapping[str, float] = field(default_factory=lambda: _LITERT_TIME)
    """By precision, the time that an op takes on its CPU, over its time in int8. Any other precision runs as float."""
    accelerator_time: Mapping[str, float] = field(default_factory=lambda: _NPU_TIME)
    """The same for the ops that its accelerator takes."""
    speedup: float = 30.0
    """An estimate of how many times quicker than its CPU that accelerator is in int8."""

    # The files that it can load.

    ops: Collection[str] | None = None
    """The builtin ops, if it has only some."""
    loading_limits: Callable[[Op, Edges], str] = lambda op, edges: ""
    """Refuses one of those for its types or its operands, at any precision."""
    release: Release | None = None
    """If its runtime or its compiler is an old release, it lacks every op version that came later."""
    max_versions: Mapping[str, int] = field(default_factory=dict)
    """Further caps on the versions of single ops."""
    one_signature: bool = False
    resizes: bool = True
    """Whether an application can give an input another shape than the one that the file stores."""

    # Its rewrites, which keep the function that the model computes.

    float_rules: tuple[RewriteRule, ...] = ()
    """For the simplified float model, before calibration and planning."""
    int8_rules: tuple[RewriteRule, ...] = ()
    """The same, only if the main precision is int8."""
    quantized_rules: tuple[RewriteRule, ...] = ()
    """For the quantized model, after its weights are fitted."""
    warnings: Callable[[Model], list[Notice]] = lambda model: []
    """About the forms that its rules could not remove."""

    # How to verify on it.

    extra: str = ""
    """The extra that installs its tools, if that is not named after the runtime."""
    locate: Callable[["Target", Runner, Program], tuple[Program, list[Notice]]] = on_installed_runtime
    """Says where the result is run, with a warning if that is only a stand-in."""
    examine: Callable[[TrialRun], Examination] = lambda trial: Examination()
    """Finds what the application must know, such as the ops left on the CPU. It may raise QuantkitError."""

    # How a model is fitted to its memory.

    plans_arena: bool = False
    """Whether Micro runs the file as it is, so that the file's order of ops and its memory plan decide the RAM."""
    compiles: bool = False
    """Whether `examine` compiles the file, and measures the RAM and flash that the result takes."""

    # Its own settings.

    options: tuple[str, ...] = ()
    """The fields of a recipe that only this target reads."""
    configure: Callable[["Target", Mapping[str, str]], "Target"] = lambda target, options: target
    """Checks the values that the user gave to those, and returns the target that they describe."""

    @property
    def prefers_tables(self) -> bool:
        """Whether it looks an activation up in a table more quickly than it runs a few more of its usual ops."""
        return self.accelerated is None and FUNCTION not in self.faster_in_float

    def rules_before_planning(self, precision: str) -> list[RewriteRule]:
        rules = [*self.float_rules, *(self.int8_rules if precision == "int8" else ())]
        if not self.resizes and self.highest_version("DYNAMIC_UPDATE_SLICE"):
            rules.append(stack_update)
        return rules

    def highest_version(self, kind: str) -> float:
        """Of a builtin op. It is 0 if the op is newer than the target, and infinite if there is no cap."""
        by_release = highest_version(kind, self.release) if self.release else math.inf
        return min(by_release, self.max_versions.get(kind, math.inf))

    def runs(self, kind: str, support: Support) -> bool:
        """Whether it can load this form of an op, and computes it correctly."""
        return self.runtime in support.runtimes and support.version <= self.highest_version(kind)

    def _has(self, kind: str, dtype: str) -> bool:
        spec = TABLE[kind]
        if spec.casts_stored and self.highest_version("CAST") < CAST_FROM_INT8:
            return False
        written = spec.written_as.get(dtype, kind)
        return kind in self.compiled_away.get(dtype, ()) or self.runs(written, spec.support(dtype))

    def op_refusal(self, op: Op, dtype: str) -> str:
        """Why an op that has a row in the op table cannot run as int8 or int16 here."""
        if not self._has(op.kind, dtype):
            return self._lack(TABLE[op.kind].support(dtype), f"{dtype} kernel for it")
        return self.op_limits(op, dtype)

    @property
    def widths(self) -> list[int]:
        """Of the weights that it takes in any form, the narrowest first."""
        return sorted({*self.weight_bits, *self.table_bits})

    def weight_form(self, bits: int, granularity: Granularity, block_size: int = 0) -> WeightFormat:
        return WeightFormat(bits, granularity, block_size, in_table=bits in self.table_bits)

    def weights_refusal(self, layer: Layer, precision: str, form: WeightFormat) -> str:
        """Why the layer cannot have its weights in this form here."""
        if form.in_table:
            if precision not in ("int8", "int16") or layer.is_lookup:
                return f"{self.name} takes {form.bits}-bit weights only for layers that compute in integers"
            return self.weights_refusal(layer, precision, WeightFormat(8, form.granularity, form.block_size))
        if form.bits not in self.weight_bits:
            return f"the compiler for {self.name} does not take {form.bits}-bit weights"
        support = support_of(layer, precision, form)
        reader = "DEQUANTIZE" if precision == "weight-only" else layer.op.kind
        if not self.runs(reader, support) and not self.emulates(layer, precision, form):
            weights = f"{form.bits}-bit weights with a scale per {form.granularity}"
            return self._lack(support, f"{precision} kernel for {weights}")
        return self.weight_limits(layer, precision, form)

    def _lack(self, support: Support, kernel: str) -> str:
        if self.runtime in support.runtimes:
            return f"{self.name} does not take the op version of the {kernel}"
        return f"{self.runtime} has no correct {kernel}"

    def time_of(self, op: Op, precision: str) -> float:
        """Over its time in int8 on the target's quickest unit. The precision is float, or a scheme's name."""
        dtype = precision if precision in ("int8", "int16") else "float"
        if self.accelerated and op.kind in self.accelerated.get(dtype, ()):
            return self.accelerator_time[dtype]
        return self.cpu_time.get(precision, self.cpu_time[dtype]) * (self.speedup if self.accelerated else 1)

    def allows_replacing(self, kind: str, replacements: Collection[str]) -> bool:
        """Whether a pass may write an op as these others. It may not, if that takes work off the accelerator."""
        return all(kind not in taken or set(replacements) <= set(taken) for taken in (self.accelerated or {}).values())

    def runs_natively(self, kind: str, dtype: str) -> bool:
        """Whether it has this op as int8 or int16, on its accelerator if it has one.

        If not, it is better to write the op as others that it does have.
        """
        if kind not in TABLE or not self._has(kind, dtype):
            return False
        return self.accelerated is None or kind in self.accelerated.get(dtype, ())
