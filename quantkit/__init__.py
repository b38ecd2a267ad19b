"""Post-training quantization for TFLite (LiteRT) models.

The names in `__all__` are the public interface; every submodule is private.
"""

from quantkit.api import calibrate, compare, inspect, quantize, tune
from quantkit.calibration.errors import QuantkitError, QuantkitWarning
from quantkit.calibration.samples.options import Samples
from quantkit.calibration.samples.sample import Calls
from quantkit.calibration.statistics import Statistics
from quantkit.comparison.result import Comparison
from quantkit.recipe import Recipe, Rule
from quantkit.results import Inspection, QuantizedModel
from quantkit.tuning.result import TunedModel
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
    "TunedModel",
    "calibrate",
    "compare",
    "inspect",
    "quantize",
    "tune",
]
