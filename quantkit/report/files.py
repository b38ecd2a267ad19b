"""Writes the report and the overlay that a verb was asked for."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.data.class_lists import own_class_names, read_classes
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError
from quantkit.files import PathLike, check_writable, replacing, together
from quantkit.formats.importer import import_model
from quantkit.formats.source import Source
from quantkit.report.explorer import overlay
from quantkit.report.findings import Findings
from quantkit.runtime.program import Program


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

    def write(self, findings: Findings, source: Source, reference: Program, quantized: Source | None = None) -> None:
        """`source` and `reference` are the float model. `quantized` is the other file, if the user gave one."""
        texts: dict[PathLike, str] = {}
        if self.report is not None:
            from quantkit.report.rendering import page

            given = Samples(None).around(self.data).class_names
            classes = read_classes(
                given, own_class_names(reference, reference.entries[0]), warn=lambda kind, text: None
            )
            named = replace(
                findings, float_name=_name(source), quantized_name=_name(quantized), class_names=classes.names
            )
            texts[self.report] = page(replace(named, shows_samples=self.shows_samples))
        if self.explorer is not None and findings.diagnosis is not None:
            texts[self.explorer] = json.dumps(overlay(findings.diagnosis, import_model(source)), indent=1)
        with together():
            for path, text in texts.items():
                with replacing(path) as file:
                    file.write(text.encode(errors="backslashreplace"))


def _name(source: Source | None) -> str:
    """Without its folders, which are no business of the reader's."""
    return Path(source.title).name if source and source.path else ""
