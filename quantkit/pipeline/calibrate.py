"""The stages of `calibrate`."""

import itertools
from dataclasses import replace
from typing import Any

from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.statistics import Statistics
from quantkit.errors import Notice, QuantkitError
from quantkit.formats.source import Source
from quantkit.graph.model import Model
from quantkit.preparation import prepare
from quantkit.recipe import Recipe
from quantkit.runtime.runner import Runner
from quantkit.tasks.choosing import choose_task


def calibrate(source: Source, data: Any, runner: Runner, *, recipe: Recipe) -> tuple[Statistics, list[Notice]]:
    """The statistics, and the warnings about the samples."""
    # Statistics serve every static scheme, and no model is refused for int16.
    task = choose_task(source, data, replace(recipe, scheme="int16"), runner)
    if not task.calibrates_as_it_reads:
        raise QuantkitError(
            f"{source.title} is a language model, which is calibrated after it is rotated. Give the text to "
            "`quantkit quantize` itself."
        )
    samples, expected, warnings, notes = task.stream()
    # Each target simplifies the model in its own way, so the statistics cover the file's own tensors too.
    model = prepare(task.model, recipe, runner, as_spelled=True)
    copies = _add_new_tensors(model, prepare(task.model, recipe, runner))
    numbers = itertools.count()
    counted = (sample for sample, _ in zip(samples, numbers, strict=False))
    observed = Calibrator(model, runner, task.program.entries, histograms=True, known=copies).statistics(
        counted, expected
    )
    return Statistics(source.sha256, next(numbers), observed, notes), warnings


def _add_new_tensors(model: Model, canonical: Model) -> set[str]:
    """Append the ops that compute what only the canonical form has. Returns the keys of those that are mere copies."""
    copies = set()
    by_key = {subgraph.key: subgraph for subgraph in canonical.subgraphs}
    for subgraph in (subgraph for subgraph in model.subgraphs if subgraph.key in by_key):
        known = {tensor.key: tensor for tensor in subgraph.tensors() if tensor.data is None}
        for op in by_key[subgraph.key].ops:
            is_new = op.outputs and all(tensor.key not in known for tensor in op.outputs)
            if is_new and not op.subgraphs and all(tensor.key in known for tensor in op.computed):
                inputs = [known[item.key] if item and item.data is None else item for item in op.inputs]
                subgraph.ops.append(replace(op, key=f"{op.key}/canonical", inputs=inputs))
                wholes = {tensor.key: [known[key] for key in tensor.part_of if key in known] for tensor in op.outputs}
                copies |= {t.key for t in op.outputs if any(whole.size == t.size for whole in wholes[t.key])}
                known |= {tensor.key: tensor for tensor in op.outputs}
    return copies
