"""The output error of a candidate on samples that it was not fitted to."""

import math

import numpy as np

from quantkit.calibration.data.store import Subset
from quantkit.evaluation.errors import OutputErrors
from quantkit.formats.programs import export_program
from quantkit.graph.model import Model
from quantkit.job import Job

# The float model's outputs are kept if they are no larger than this, and computed again otherwise.
_CACHE_BYTES = 64 << 20


class Judge:
    def __init__(self, job: Job, samples: Subset) -> None:
        self._job, self._samples = job, samples
        sizes = [sum(4 * math.prod(port.shape) for port in entry.outputs) for entry in job.reference.entries]
        small = sum(sizes[sample.entry] * len(sample.calls) for sample in samples) <= _CACHE_BYTES
        self._expected = [outputs for _, (outputs,) in job.runner.predict([job.reference], samples)] if small else None

    def error(self, model: Model) -> float:
        """Noise over signal, averaged over the outputs, so the worst output counts most."""
        job = self._job
        program = export_program(model, job.runner, "the quantized model", job.recipe.feedback)
        errors = OutputErrors(job.reference.entries)
        programs = [program] if self._expected else [job.reference, program]
        for number, (sample, outputs) in enumerate(job.runner.predict(programs, self._samples)):
            errors.add(sample.entry, self._expected[number] if self._expected else outputs[0], outputs[-1])
        job.runner.discard(program)
        return float(np.mean([sums.noise_ratio for sums in errors.sums.values()] or [0]))
