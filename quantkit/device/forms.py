"""A quantized model as its file for a device, and the RAM and flash that the file takes there."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantkit.device.arena import plan_arena
from quantkit.device.order import reordered
from quantkit.device.pieces import split_layers
from quantkit.device.prices import device_work
from quantkit.device.stripes import Stretch, striped
from quantkit.device.stripping import strip_bias_scales, strip_names
from quantkit.formats.parts import size_of
from quantkit.formats.programs import export_program
from quantkit.graph.lookup_tables import decoding, index_bits
from quantkit.graph.memory import aligned, scratch_bytes
from quantkit.graph.model import Model, Op
from quantkit.ops.layers import layer_of
from quantkit.ops.versions import stamp_versions
from quantkit.runtime.program import Sample
from quantkit.runtime.runner import Runner
from quantkit.targets.deployment import Deployment, TrialRun
from quantkit.targets.target import Target

# A DECODE op with its three tensors and its table takes about this much of the file.
_DECODING_BYTES = 300


@dataclass(frozen=True, eq=False)
class Form:
    """A finished model, with the steps that are to be applied to it. None of them changes an output."""

    model: Model = field(repr=False)
    table_bits: int = 0
    """Weights with so few values that an index of this many bits tells them apart go into look-up tables."""
    stretches: tuple[Stretch, ...] = ()
    is_planned: bool = False
    has_names: bool = True
    has_bias_scales: bool = True

    def reordered(self) -> "Form | None":
        """None if no order is better than the model's own."""
        twin = self.model.copy()
        main = twin.subgraphs[0]
        ops = reordered(main, self.scratch)
        if ops == main.ops:
            return None
        main.ops = ops
        return replace(self, model=twin)

    def in_pieces(self, widths: Mapping[str, int]) -> "Form":
        twin = self.model.copy()
        split_layers(twin, widths)
        stamp_versions(twin)
        return replace(self, model=twin)

    def added_work(self, before: "Form") -> float:
        """In percent, on a microcontroller."""
        return 100 * (self._work / before._work - 1)

    @property
    def _work(self) -> int:
        return sum(device_work(op, self.scratch) for op in striped(self.model.subgraphs[0], self.stretches))

    def scratch(self, op: Op) -> int:
        """Weights that a table expands for one op take RAM just as its scratch does."""
        return scratch_bytes(op) + (aligned(op.input(1).size) if self._has_table(op) else 0)

    @cached_property
    def _tabled(self) -> set[str]:
        """The keys of the weights that a table makes smaller."""
        layers = (layer for op in self.model.ops() if (layer := layer_of(op)) and not layer.is_lookup)
        weights = (layer.weights for layer in layers if layer.weights.dtype == "int8") if self.table_bits else ()
        bits = {tensor: index_bits(tensor) for tensor in weights}
        saved = {tensor.key: tensor.size * (8 - own) / 8 for tensor, own in bits.items() if own <= self.table_bits}
        return {key for key, count in saved.items() if count > _DECODING_BYTES}

    def _has_table(self, op: Op) -> bool:
        return bool((weights := op.optional(1)) and weights.key in self._tabled)

    @cached_property
    def graph(self) -> Model:
        """As it is written. With no step to apply, that is the model itself."""
        if not (self._tabled or self.stretches or self.is_planned) and self.has_names and self.has_bias_scales:
            return self.model
        graph = self.model.copy()
        main = graph.subgraphs[0]
        main.ops = striped(main, self.stretches)
        stamp_versions(graph)
        if not self.has_bias_scales:
            strip_bias_scales(graph)
        for subgraph in graph.subgraphs:
            subgraph.ops = [part for op in subgraph.ops for part in self._with_decoding(op)]
        if not self.has_names:
            strip_names(graph)
        if self.is_planned:
            graph.arena_offsets = plan_arena(main)
        return graph

    def _with_decoding(self, op: Op) -> list[Op]:
        """Each reader gets a DECODE of its own, so that the weights take RAM only while it runs."""
        if not self._has_table(op):
            return [op]
        decode = decoding(op.input(1), f"{op.key}/table")
        return [decode, replace(op, inputs=[op.inputs[0], decode.output, *op.inputs[2:]])]


@dataclass(frozen=True, eq=False)
class Measurement:
    form: Form
    size_bytes: int
    deployment: Deployment
    """Empty unless the target was asked."""

    @property
    def ram_bytes(self) -> int | None:
        return self.deployment.arena_bytes


def measurement_of(form: Form, target: Target, runner: Runner, asks_target: bool, max_ram: int | None) -> Measurement:
    """The target loads the file, or compiles it, but does not run it."""
    if not asks_target:
        return Measurement(form, size_of(form.graph), Deployment())
    program = export_program(form.graph, runner, "the quantized model")
    size_bytes = os.path.getsize(program.path)
    located, _ = target.locate(target, runner, program)  # Its warnings come again when the result is verified.
    deployment = target.examine(TrialRun(runner, located, form.graph, Sample(()), max_ram)).deployment
    runner.unload(located)
    runner.discard(program)
    return Measurement(form, deployment.vela.file_bytes if deployment.vela else size_bytes, deployment)
