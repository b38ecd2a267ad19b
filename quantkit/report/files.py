"""Writes the report and the overlay that a verb was asked for."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.data.class_lists import own_class_names, read_classes
from quantkit.data.options import Samples
from quantkit.data.store import Subset
from quantkit.errors import QuantkitError
from quantkit.files import PathLike, check_writable, replacing, together
from quantkit.formats.importer import import_model
from quantkit.formats.source import Source, open_source
from quantkit.graph.model import Model
from quantkit.inspection import inspect_source
from quantkit.job import Job
from quantkit.ops.table import CASTS
from quantkit.plan.advice import Adviser
from quantkit.recipe import Recipe
from quantkit.report.explorer import overlay
from quantkit.report.findings import Findings, findings_of
from quantkit.results.comparison import Comparison
from quantkit.results.diagnosis import Diagnosis
from quantkit.results.model import OpInfo, QuantizedModel
from quantkit.results.tuning import TunedModel
from quantkit.runtime.program import Program
from quantkit.runtime.runner import Runner


@dataclass(frozen=True)
class Reports:
    """The files that were asked for. Making one checks their paths, so do that before the long work."""

    report: PathLike | None
    explorer: PathLike | None
    data: Any
    shows_samples: bool = False

    def __post_init__(self) -> None:
        # The suffix also keeps a slip of the hand from overwriting a model or samples.
        for name, path, suffixes in (
            ("report", self.report, (".html", ".htm")),
            ("explorer", self.explorer, (".json",)),
        ):
            if path is None:
                continue
            if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in suffixes:
                raise QuantkitError(f"The {name} file must have a name that ends in {suffixes[0]}, not {path}.")
            check_writable(path)
        if self.shows_samples and self.report is None:
            raise QuantkitError("--report-samples adds samples to the report. Name that with --report FILE.html.")
        if self.explorer is not None and self.data is None:
            raise QuantkitError("--explorer shows errors measured on samples. Give some with --data.")

    @property
    def wanted(self) -> bool:
        return self.report is not None or self.explorer is not None

    def write_made(self, job: Job, result: QuantizedModel | TunedModel) -> list[str]:
        """For a model that the job made. Returns warnings: a failure here must not cost the user that model."""
        if not self.wanted:
            return []
        findings = findings_of(result)
        problems: list[str] = []
        if job.decoding and self.explorer is not None:
            problems.append("No overlay was written. For a language model, `quantkit compare --explorer` writes it.")
        elif len(job.held) and not job.decoding:
            graphs = job.original, import_model(open_source(result.to_bytes()))
            diagnosis, problems = try_diagnosis(job.runner, *graphs, job.held, job.adviser)
            findings = replace(findings, diagnosis=diagnosis)
        try:
            self._write(replace(findings, warnings=(*findings.warnings, *problems)), job.source, job.reference)
        except QuantkitError as error:
            problems.append(str(error))
        return problems

    def write_compared(
        self, comparison: Comparison, source: Source, reference: Program, other: Source, made: object
    ) -> None:
        """`made` is what the user gave as the quantized model, which may know the reasons for its precisions."""
        if self.wanted:
            ops = made.ops if isinstance(made, QuantizedModel) else _ops_in(other)
            self._write(replace(findings_of(comparison), ops=ops, quantized_name=_name(other)), source, reference)

    def _write(self, findings: Findings, source: Source, reference: Program) -> None:
        texts: dict[PathLike, str] = {}
        if self.report is not None:
            from quantkit.report.rendering import page

            given = Samples(None).around(self.data).class_names
            classes = read_classes(given, own_class_names(reference, reference.entries[0]), warn=lambda _: None)
            named = replace(findings, float_name=_name(source), class_names=classes.names)
            texts[self.report] = page(replace(named, shows_samples=self.shows_samples))
        if self.explorer is not None and findings.diagnosis is not None:
            texts[self.explorer] = json.dumps(overlay(findings.diagnosis, import_model(source)), indent=1)
        with together():
            for path, text in texts.items():
                with replacing(path) as file:
                    file.write(text.encode(errors="backslashreplace"))


def try_diagnosis(
    runner: Runner, model: Model, quantized: Model, samples: Subset, adviser: Adviser
) -> tuple[Diagnosis | None, list[str]]:
    """The diagnosis or a warning, since a report without its layers is still worth having."""
    from quantkit.diagnosis.diagnose import diagnose

    try:
        return diagnose(runner, model, quantized, samples, adviser), []
    except QuantkitError as error:
        return None, [f"The layers could not be measured, so there is no plot or overlay of them: {error}"]


def _name(source: Source) -> str:
    """Without its folders, which are no business of the reader's."""
    return Path(source.title).name if source.path else ""


def _ops_in(source: Source) -> tuple[OpInfo, ...]:
    """A file does not say why an op is float, but its graph may."""
    inspection = inspect_source(source, Recipe())
    reasons = {op.at: op.reason for op in inspection.would_stay_float}
    ops = (op for op in inspection.ops if op.type not in CASTS)
    return tuple(replace(op, reason=reasons.get(op.at, "")) if op.precision == "float" else op for op in ops)
