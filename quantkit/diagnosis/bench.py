"""Runs variants of a model on the same samples, and measures the error of their outputs."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.runtime.program import Program
from quantkit.calibration.runtime.runner import Outputs, Runner, shards_of
from quantkit.calibration.runtime.sample import Sample
from quantkit.formats.programs import export_program
from quantkit.graph.interface import Feedback
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.measures import decibels

# What an output counts as, relative to its signal, if it has another shape or is not finite.
_UNUSABLE = 100.0


@dataclass(frozen=True)
class Errors:
    """Sums of squares, with a row for each sample and a column for each output."""

    signal: Array
    noise: Array
    counts: Array

    @property
    def totals(self) -> Array:
        """Each output's signal. One that is always zero is judged by its mean squared error."""
        signal = self.signal.sum(axis=0)
        return np.where(signal > 0, signal, np.maximum(self.counts.sum(axis=0), 1))

    @property
    def ratios(self) -> Array:
        return self.noise.sum(axis=0) / self.totals

    def first(self, count: int) -> "Errors":
        return Errors(self.signal[:count], self.noise[:count], self.counts[:count])

    @property
    def sqnr_db(self) -> float:
        return worst_db(self.ratios)


def worst_db(ratios: Array) -> float:
    return decibels(float(ratios.max(initial=0)))


def errors_of(reference: Program, pairs: Iterable[tuple[Sample, Outputs, Outputs]]) -> Errors:
    """Each pair is a sample, the outputs expected of it, and those it got."""
    starts = np.cumsum([0, *(len(entry.outputs) for entry in reference.entries)])
    ports = [port for entry in reference.entries for port in entry.outputs]
    # Distances between indices mean little, so those count only in a model that gives nothing else.
    kinds = "f" if any(port.scale or port.dtype.startswith("float") for port in ports) else "biuf"
    rows = []
    for sample, expected, actual in pairs:
        rows.append(np.zeros((3, starts[-1])))
        for wanted, got in zip(expected, actual, strict=True):
            for position, value in enumerate(wanted):
                if value.dtype.kind in kinds:
                    rows[-1][:, starts[sample.entry] + position] += _sums(value, got[position])
    return Errors(*np.stack(rows, axis=1))


def _sums(expected: Array, actual: Array) -> tuple[float, float, int]:
    if actual.shape == expected.shape and expected.dtype.kind == "f":
        with np.errstate(all="ignore"):
            signal, noise = float(np.square(expected).sum()), float(np.square(actual - expected).sum())
        if np.isfinite(signal + noise):
            return signal, noise, expected.size
    finite = np.isfinite(expected)
    wanted = np.where(finite, expected, 0).astype(np.float64)
    signal = float(np.square(wanted).sum())
    if actual.shape == expected.shape:
        noise = float(np.square(np.where(finite, actual, 0) - wanted).sum())
        if np.isfinite(noise):
            return signal, noise, expected.size
    return signal, _UNUSABLE * (signal or 1.0), expected.size


class Bench:
    def __init__(
        self,
        runner: Runner,
        reference: Model,
        samples: Iterable[Sample],
        feedback: Feedback | None,
        weights: Array | None = None,
    ) -> None:
        """If the samples stand for more, `weights` turn each one's noise on each output into its part of a ratio."""
        self.runner, self._feedback, self._weights = runner, feedback, weights
        self._samples = list(samples)
        self._reference = self._export(reference)
        self._expected = [outputs for _, (outputs,) in runner.predict([self._reference], self._samples)]
        runner.discard(self._reference)

    def _export(self, model: Model) -> Program:
        return export_program(model, self.runner, "a variant of the model", self._feedback)

    def ratios_and_size(self, model: Model) -> tuple[Array, int]:
        """Noise over signal for each output, and the bytes of the file. It uses every worker."""
        program = self._export(model)
        actual = (outputs for _, (outputs,) in self.runner.predict([program], self._samples))
        return self._finish(program, actual)

    def ratios(self, model: Model) -> Array:
        """It uses one worker, so that `runner.map` can measure many variants at once."""
        program = self._export(model)

        def actual() -> Iterator[Outputs]:
            for shard in shards_of(self._samples):
                yield from self.runner.ask("predict", [program], [sample.message for sample in shard])[0]

        return self._finish(program, actual())[0]

    def _finish(self, program: Program, actual: Iterable[Outputs]) -> tuple[Array, int]:
        errors = errors_of(self._reference, zip(self._samples, self._expected, actual, strict=True))
        size = os.path.getsize(program.path)
        self.runner.discard(program)
        return errors.ratios if self._weights is None else (errors.noise * self._weights).sum(axis=0), size
