"""Post-training quantization for TFLite (LiteRT) models.

The names in `__all__` are the public interface; every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from quantkit.version import VERSION

__version__ = VERSION
__all__ = [
    "Calls",
    "Comparison",
    "Inspection",
    "QuantizedModel",
    "QuantkitError",
    "QuantkitWarning",
    "Recipe",
    "Rule",
    "Samples",
    "Statistics",
    "Sweep",
    "TunedModel",
    "calibrate",
    "compare",
    "inspect",
    "quantize",
    "sweep",
    "tune",
]

if TYPE_CHECKING:
    from quantkit.api import calibrate, compare, inspect, quantize, sweep, tune
    from quantkit.calibration.statistics import Statistics
    from quantkit.data.options import Samples
    from quantkit.data.records import Calls
    from quantkit.errors import QuantkitError, QuantkitWarning
    from quantkit.recipe import Recipe, Rule
    from quantkit.results.comparison import Comparison
    from quantkit.results.model import Inspection, QuantizedModel
    from quantkit.results.sweep import Sweep
    from quantkit.results.tuning import TunedModel
else:
    _HOMES = {
        "Calls": "data.records",
        "QuantkitError": "errors",
        "QuantkitWarning": "errors",
        "Rule": "recipe",
        "Samples": "data.options",
    }

    # On first use, so that the command can start a worker before it imports anything heavy.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
        return getattr(importlib.import_module(f"quantkit.{_HOMES.get(name, 'api')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
