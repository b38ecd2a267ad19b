"""All that a report can show."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.errors import Notice, without_samples
from quantkit.evaluation.check import Verdict, verdict_of
from quantkit.results.comparison import Comparison
from quantkit.results.diagnosis import Diagnosis
from quantkit.results.footprint import Footprint
from quantkit.results.model import OpInfo, QuantizedModel
from quantkit.results.tuning import TunedModel
from quantkit.targets.catalog import find_target
from quantkit.targets.deployment import VelaFigures


@dataclass(frozen=True, kw_only=True)
class Device:
    """What a model asks of a microcontroller, and what it was allowed."""

    footprint: Footprint
    arena_bytes: int | None
    """None if Micro did not run it."""
    arena_estimated: bool = False
    file_bytes: int
    """Of the file that is flashed."""
    vela: VelaFigures | None = None
    max_ram: int | None = None
    max_size: int | None = None
    suggests_max_ram: bool = False
    """Whether that budget was not given, and would be taken."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The results of any verb, in one form for the templates."""

    float_name: str = ""
    quantized_name: str = ""
    comparison: Comparison | None
    warnings: tuple[Notice, ...]
    ops: tuple[OpInfo, ...] = ()
    diagnosis: Diagnosis | None = None
    model: QuantizedModel | None = None
    """Set if this run made the model, so that the comparison was on calibration or validation samples."""
    tuned: TunedModel | None = None
    device: Device | None = None
    """Set if the model is for a microcontroller."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    shows_samples: bool = False
    """Whether the user asked for the samples' pictures and names. Reports and notebooks get passed on."""

    @property
    def verdict(self) -> Verdict:
        checks, summary = (self.tuned.checks, self.tuned.summary) if self.tuned else ((), "")
        return verdict_of(self.comparison, self.warnings, checks, summary)

    def to_show(self) -> "Findings":
        """Without anything of single samples, unless that was asked for."""
        if self.shows_samples:
            return self
        comparison = self.comparison and replace(self.comparison, changed_most=(), changed_transcripts=())
        return replace(self, comparison=comparison, warnings=tuple(map(without_samples, self.warnings)))


def findings_of(result: Comparison | QuantizedModel | TunedModel) -> Findings:
    if isinstance(result, Comparison):
        device = None
        if result.footprint:
            device = Device(
                footprint=result.footprint, arena_bytes=result.arena_bytes, file_bytes=result.quantized_bytes
            )
        return Findings(comparison=result, warnings=result.warnings, diagnosis=result.diagnosis, device=device)
    tuned = result if isinstance(result, TunedModel) else None
    model = result.model if isinstance(result, TunedModel) else result
    # The verdict already gives a search's summary.
    warnings = tuple(warning for warning in result.warnings if not (tuned and warning in tuned.summary))
    return Findings(
        comparison=model.comparison, warnings=warnings, ops=model.ops, model=model, tuned=tuned, device=device_of(model)
    )


def device_of(model: QuantizedModel) -> Device | None:
    """None unless its target is a microcontroller."""
    target = find_target(model.recipe.target, model.recipe.profile)
    if target.runtime != "micro":
        return None
    found = model.deployment
    is_measured = bool(found.arena_bytes) and not found.arena_estimated
    takes_budget = bool(target.plans_arena or target.compiles)
    return Device(
        footprint=model.footprint,
        arena_bytes=found.arena_bytes,
        arena_estimated=bool(found.arena_estimated),
        file_bytes=found.vela.file_bytes if found.vela else model.size_bytes,
        vela=found.vela,
        max_ram=model.recipe.max_ram,
        max_size=model.recipe.max_size,
        suggests_max_ram=is_measured and takes_budget and model.recipe.max_ram is None,
    )
