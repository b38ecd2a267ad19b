"""Fills the templates. Every value is escaped, so names from models and files stay text."""

import re
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from quantkit.errors import printable, shortened
from quantkit.evaluation.sentences import task_sentence, task_sentences
from quantkit.graph.names import short_name
from quantkit.report import costs, tables, wording
from quantkit.report.cards import cards_of
from quantkit.report.findings import Findings, findings_of
from quantkit.results.comparison import Comparison
from quantkit.results.model import Inspection, QuantizedModel
from quantkit.results.tuning import TunedModel
from quantkit.spelling import spelled
from quantkit.version import VERSION

_CODE = re.compile(r"`([^`]+)`")


def with_short_names(sentence: str) -> str:
    """Any very long word in it is taken to be a name."""
    return " ".join(short_name(word, 48) for word in sentence.split(" "))


def with_code(sentence: str) -> Markup:
    """What stands between backticks is set as code, and everything is escaped."""
    parts = _CODE.split(printable(sentence))
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _shown(value: Any) -> Any:
    """Every value passes through this on its way into a template."""
    if value is None:
        return ""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("quantkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "short": shortened,
        "short_name": short_name,
        "short_names": with_short_names,
        "with_code": with_code,
        # Jinja applies any other filter to a constant only once, and the spelling can change between reports.
        "spelled": jinja2.pass_context(lambda context, text: spelled(text)),
        "figure": wording.figure_text,
        "size": wording.size_text,
    }
    templates.globals.update(
        costs=costs,
        wording=wording,
        task_sentence=task_sentence,
        task_sentences=task_sentences,
        tables=tables,
        version=VERSION,
    )
    return templates


def _fill(template: str, findings: Findings, **more: Any) -> str:
    findings = findings.to_show()
    return (
        templates()
        .get_template(template)
        .render(**vars(findings), verdict=findings.verdict, cards=cards_of(findings), **more)
    )


def page(findings: Findings) -> str:
    """The whole report, as one file of HTML."""
    from quantkit.report import pictures, plots  # A notebook cell does without them.

    return _fill("page.html", findings, plots=plots, pictures=pictures)


def notebook_cell(result: Comparison | QuantizedModel | TunedModel | Inspection) -> str:
    """The verdict and the tables, without plots or anything of single samples."""
    if isinstance(result, Inspection):
        return templates().get_template("inspection.html").render(inspection=result)
    return _fill("cell.html", findings_of(result))
