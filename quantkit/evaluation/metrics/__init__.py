"""The measures of a task that `--metric` names. A file here that defines `SPECS` is found without being listed."""

from collections.abc import Sequence
from typing import Any

from quantkit.discovery import defined_in
from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.metrics.own import own_metric
from quantkit.evaluation.metrics.spec import MetricSpec

_SPECS: list[MetricSpec] = [spec for specs in defined_in(__name__, "SPECS") for spec in specs]
METRICS = {spec.name: spec for spec in sorted(_SPECS, key=lambda spec: spec.name)}


def metric_specs(given: Any) -> tuple[MetricSpec, ...]:
    """From what a user gave as `metric`: a name, a function, a list of those, or None."""
    if given is None:
        return ()
    items = given if isinstance(given, Sequence | set | frozenset) and not isinstance(given, str) else [given]
    return tuple(dict.fromkeys(map(_spec, items)))


def _spec(item: Any) -> MetricSpec:
    if callable(item):
        return own_metric(item)
    if not isinstance(item, str) or item not in METRICS:
        raise QuantkitError(f"metric must be one of {listed(METRICS, len(METRICS))}, or a function, not {item!r}.")
    return METRICS[item]
