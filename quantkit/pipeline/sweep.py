"""The stages of `sweep`: read and calibrate once, make each form as `quantize` would, then measure and rank them."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from quantkit.data.data_yaml import validation_in
from quantkit.data.documents import listed_text
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.budget import NEEDS_LABELS, Budget
from quantkit.evaluation.check import check_budgets
from quantkit.evaluation.judges.judge import Question
from quantkit.formats.source import Source
from quantkit.pipeline.bundles import Packing
from quantkit.pipeline.quantize import finish
from quantkit.pipeline.sharing import SharedStart
from quantkit.pipeline.start import Prepared, open_task
from quantkit.plan.advice import faults_of
from quantkit.plan.planner import Planner
from quantkit.plan.refusals import refuse_if_unmet
from quantkit.progress import progress_bar
from quantkit.recipe import Recipe
from quantkit.results.model import QuantizedModel
from quantkit.results.sweep import MissingRow, Sweep
from quantkit.runtime.runner import Runner
from quantkit.spelling import spelled
from quantkit.sweeping.forms import Form, Planned, Wanted
from quantkit.sweeping.table import Made, tabulate
from quantkit.tasks.calibrated import Calibrated
from quantkit.tasks.task import SearchNeeds
from quantkit.verify.causes import explaining_failures

_log = logging.getLogger(__name__)

_NAMED_OP = re.compile(r"^([A-Z_0-9]+) .*: (.*)$")


@dataclass(frozen=True)
class Sweeping:
    """The arguments of `quantkit.sweep`."""

    recipe: Recipe
    """What all the rows have in common, with the device's budgets."""
    wanted: Wanted
    budget: Budget
    """Of accuracy."""
    validation: Any
    file_names: Callable[[str], tuple[str, str]]
    """Of a row's file and its recipe, by the row's name."""
    packed: Packing


@dataclass
class _Missing:
    """The forms that have no file, with the reasons."""

    source: Source
    runner: Runner
    recipe: Recipe
    rows: dict[Form, MissingRow] = field(default_factory=dict)

    def skip(self, form: Form, reason: str, failed: bool = False) -> None:
        _log.info("%s %s: %s", form.name, "failed" if failed else "is skipped", reason)
        self.rows[form] = MissingRow(form.name, spelled(reason), failed)

    @contextmanager
    def if_refused(self, form: Form, failed: bool = False) -> Iterator[None]:
        """An error in the block ends this form alone."""
        try:
            with explaining_failures(self.source, self.recipe, self.runner.timeout):
                yield
        except QuantkitError as error:
            lines = [line.strip() for line in str(error).splitlines()]
            self.skip(form, " ".join(lines) if failed else _gist(lines), failed)

    def error(self) -> QuantkitError:
        """For a sweep that is left with nothing."""
        by_reason: dict[str, list[str]] = {}
        for row in self.rows.values():
            by_reason.setdefault(row.reason, []).append(row.name)
        lines = [f"  {listed(names)}: {reason}" for reason, names in by_reason.items()]
        return QuantkitError("No form of the model could be made:", *lines)


def _gist(refusal: list[str]) -> str:
    """Its first line, with the type and the cause of the first op that it lists. The other rows are the remedy."""
    if len(refusal) == 1 or not refusal[0].endswith(":"):
        return refusal[0]
    return f"{refusal[0]} " + _NAMED_OP.sub(r"\2 (\1).", refusal[1])


def sweep(source: Source, data: Any, runner: Runner, asked: Sweeping) -> Sweep:
    if data is None:
        raise QuantkitError("The sweep measures each file on samples. Give them with --data.")
    data = listed_text(data) if source.tokenizer else data
    forms = asked.wanted.forms(asked.recipe)
    missing = _Missing(source, runner, asked.recipe)
    recipes = _recipes(forms, missing)
    shared = _start(source, data, runner, list(recipes.values()), asked)

    made: dict[Form, QuantizedModel] = {}
    with progress_bar("Sweeping", len(recipes), runner.progress, "forms") as advance:
        for form, recipe in recipes.items():
            admitted = None
            with missing.if_refused(form):
                admitted = _admit(form, shared.prepared(recipe), shared, made, asked)
            if admitted:
                prepared, calibrated = admitted
                _finish(form, prepared, calibrated, made, missing)
            advance(1)
    if not made:
        raise missing.error()

    rows = [
        Made(form.name, form.flags(asked.recipe), *asked.file_names(form.name), model, asked.packed(model))
        for form, model in made.items()
    ]
    return tabulate(calibrated, rows, [missing.rows[form] for form in forms if form in missing.rows])


def _recipes(forms: list[Form], missing: _Missing) -> dict[Form, Recipe]:
    """Of the forms that go with the target and the other settings."""
    recipes = {}
    for form in forms:
        with missing.if_refused(form):
            if faults := faults_of(recipe := form.recipe(missing.recipe)):
                raise QuantkitError(faults)
            recipes[form] = recipe
    if not recipes:
        raise missing.error()
    return recipes


def _start(source: Source, data: Any, runner: Runner, recipes: list[Recipe], asked: Sweeping) -> SharedStart:
    """A fault of the model or the samples ends the sweep here."""
    budget = asked.budget
    # A language model refuses int8, which is the first.
    opened = open_task(source, data, recipes[-1], runner, transcribed=budget.reads_text)
    opened.outputs.task.judge.check_applies(budget)
    validation = validation_in(data) if asked.validation is None else asked.validation
    shared = SharedStart(opened, data, recipes, SearchNeeds(validation, budget.max_drop is not None, only_checks=True))
    if budget.needs_labels and not shared.samples.checked.labelled:
        which = "--data" if validation is None else "--validation"
        raise QuantkitError(f"The samples of {which} have no labels. {NEEDS_LABELS}")
    return shared


def _admit(
    form: Form, prepared: Prepared, shared: SharedStart, made: dict[Form, QuantizedModel], asked: Sweeping
) -> tuple[Prepared, Calibrated]:
    """Raises QuantkitError if the form is not worth making, or if the planner refuses it."""
    task = prepared.task
    if task.recipe.scheme != form.scheme:
        raise QuantkitError(*task.notes)
    calls = sum(len(item.sample.calls) for item in (shared.samples.kept + shared.samples.checked).items)
    planned = Planned(task.view(prepared.model), Planner(prepared.model, {}).preview(task.recipe), calls)
    if reason := asked.wanted.why_left_out(form, planned, made):
        raise QuantkitError(reason)
    calibrated = replace(shared.calibrated(prepared), budget=asked.budget)
    planner = Planner(calibrated.model, calibrated.observed)
    refuse_if_unmet(planner, planner.plan(task.recipe), calibrated.adviser(task.recipe))
    return prepared, calibrated


def _finish(
    form: Form, prepared: Prepared, calibrated: Calibrated, made: dict[Form, QuantizedModel], missing: _Missing
) -> None:
    _log.info("Making %s.", form.name)
    with missing.if_refused(form, failed=True):
        model = finish(prepared, calibrated)
        if twin := next((other for other in made if _same_file(made[other], model)), None):
            missing.skip(form, f"It came out as the same file as {twin.name}.")
        else:
            made[form] = model
    if not made:
        _require_a_verdict(calibrated)


def _same_file(first: QuantizedModel, second: QuantizedModel) -> bool:
    return first.size_bytes == second.size_bytes and first.to_bytes() == second.to_bytes()


def _require_a_verdict(calibrated: Calibrated) -> None:
    """If the float model cannot be judged against itself, the samples or the metric would fail every form."""
    task, checking = calibrated.task, calibrated.checking
    question = Question(calibrated.budget, calibrated.adviser(task.recipe), alphabet=task.alphabet)
    check_budgets(calibrated.budget, task.judge.examine(checking, checking.reference, question))
