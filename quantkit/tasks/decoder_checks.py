"""What is found out about a quantized decoder by running its own signatures."""

import math
from dataclasses import replace

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.formats.programs import export_program
from quantkit.kernels import Array
from quantkit.kernels.divergence import divergence_sums
from quantkit.language.decoder import Decoder
from quantkit.language.window import stepwise_sample, window_sample
from quantkit.results.model import CacheInfo
from quantkit.runtime.program import Call, Entry, Program, Sample
from quantkit.runtime.runner import Runner

# The window and the file's own signatures round the same activations, apart from values that lie near a tie.
_CHECKED_STEPS = 8
_SAME_MODEL_KL = 0.1
_TIMING_SECONDS = 0.2
_TIMED_TOKENS = 16


def check_window(
    runner: Runner, decoder: Decoder, whole: Program, window: Program, tokens: Array, pad: int | None
) -> None:
    """The figures come from the window, so the file's own signatures must give the same logits."""
    stepwise = stepwise_sample(decoder, tokens, len(tokens) // 2, _CHECKED_STEPS, pad)
    assert stepwise.label is not None
    steps = len(stepwise.label)
    ((_, (by_call,)),) = runner.predict([whole], [stepwise])
    ((_, (((at_once,),),)),) = runner.predict([window], [window_sample(decoder, tokens)])
    by_step = np.stack([outputs[decoder.logits].reshape(-1) for outputs in by_call[-steps:]])
    divergence = float(divergence_sums(at_once[:steps], by_step).noise_ratio)
    if divergence > _SAME_MODEL_KL:
        raise QuantkitError(
            f"Prefill and decode do not give the logits that were fitted and measured (KL {divergence:.2g}), so "
            "nothing was written. Quantize the model with no samples at --effort fast, and please report this."
        )


def loading_sample(entry: Entry, length: int) -> Sample:
    """For a file that has run already. It takes a call to lay out only a signature whose sizes are still open."""
    shapes = [[length if size == -1 else size for size in port.shape_signature] for port in entry.inputs]
    if shapes == [list(port.shape) for port in entry.inputs]:
        return Sample(())
    return Sample(
        (Call(0, tuple(np.zeros(shape, port.dtype) for shape, port in zip(shapes, entry.inputs, strict=True))),)
    )


def cache_sizes(source: Decoder, quantized: Decoder, slowdown: float | None = None) -> CacheInfo | None:
    def size(decoder: Decoder) -> int:
        ports = (port for port in decoder.entry.caches if port.name in decoder.caches)
        return sum(math.prod(port.shape) * np.dtype(port.dtype).itemsize for port in ports)

    dtype = next((port.dtype for port in quantized.entry.caches if port.name in quantized.caches), None)
    if dtype is None:
        return None
    return CacheInfo(
        dtype=dtype, tokens=quantized.context, size_bytes=size(quantized), float_bytes=size(source), slowdown=slowdown
    )


def slowdown(runner: Runner, decoder: Decoder, other: Decoder) -> float:
    """The time of one's decode step over the other's, taken in turns on the same engine."""
    programs = [export_program(one.model, runner, "the quantized model") for one in (decoder, other)]
    # An entry with no logits runs on the Interpreter, which takes caches of any type.
    driven = [
        replace(program, entries=tuple(replace(entry, logits=None) for entry in one.entries))
        for program, one in zip(programs, (decoder, other), strict=True)
    ]
    request = {"sample": Sample(tuple(decoder.steps(np.zeros(1, np.int64), 0))).message, "seconds": _TIMING_SECONDS}
    seconds, other_seconds = runner.ask("latency", driven, request | {"least_calls": _TIMED_TOKENS})
    for program in programs:
        runner.discard(program)
    return seconds / other_seconds
