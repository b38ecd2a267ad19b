"""The measures of a task that `--metric` names. To add one, write a module with a MetricSpec and list it here."""

import importlib
from collections.abc import Sequence
from typing import Any

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.metrics.spec import MetricSpec

METRICS = {"mae": "regression", "rmse": "regression", "iou": "overlap", "map": "average_precision"}
"""Each name with its module, where the spec has that name in capitals. A module is imported only when it is used."""


def metric_specs(given: Any) -> tuple[MetricSpec, ...]:
    """From what a user gave as `metric`: a name, a function, a list of those, or None."""
    if given is None:
        return ()
    items = given if isinstance(given, Sequence | set | frozenset) and not isinstance(given, str) else [given]
    return tuple(dict.fromkeys(map(_spec, items)))


def _spec(item: Any) -> MetricSpec:
    if callable(item):
        from quantkit.evaluation.metrics.own import own_metric

        return own_metric(item)
    if not isinstance(item, str) or item not in METRICS:
        raise QuantkitError(f"metric must be one of {listed(METRICS)}, or a function, not {item!r}.")
    return getattr(importlib.import_module(f"{__name__}.{METRICS[item]}"), item.upper())
