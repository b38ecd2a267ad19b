"""The measures of a task that `--metric` names. A file here that defines `SPECS` is found without being listed."""

import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

from quantkit.errors import QuantkitError, listed
from quantkit.evaluation.metrics.own import own_metric
from quantkit.evaluation.metrics.spec import MetricSpec

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
_SPECS: list[MetricSpec] = [spec for module in _MODULES for spec in getattr(module, "SPECS", ())]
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
        raise QuantkitError(f"metric must be one of {listed(METRICS)}, or a function, not {item!r}.")
    return METRICS[item]
