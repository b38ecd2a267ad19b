"""The measures of a task that `--metric` names. To add one, write a module with a MetricSpec and list it here."""

from collections.abc import Sequence
from typing import Any

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.metrics import average_precision, overlap, regression
from quantkit.evaluation.metrics.own import own_metric
from quantkit.evaluation.metrics.spec import MetricSpec

_SPECS = (regression.MAE, regression.RMSE, overlap.IOU, average_precision.MAP)
METRICS = {spec.name: spec for spec in _SPECS}


def metric_specs(given: Any) -> tuple[MetricSpec, ...]:
    """From what a user gave as `metric`: a name, a function, a list of those, or None."""
    if given is None:
        return ()
    items = given if isinstance(given, Sequence | set | frozenset) and not isinstance(given, str) else [given]
    specs = []
    for item in items:
        if callable(item):
            specs.append(own_metric(item))
        elif not isinstance(item, str) or item not in METRICS:
            raise QuantkitError(f"metric must be one of {listed(METRICS)}, or a function, not {item!r}.")
        elif METRICS[item] not in specs:
            specs.append(METRICS[item])
    return tuple(specs)
