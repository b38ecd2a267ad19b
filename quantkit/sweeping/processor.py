"""What this processor has of the instructions that decide how a phone ranks the forms."""

import importlib
import platform
from collections.abc import Mapping
from contextlib import suppress

from quantkit.results.sweep import Processor

_DOT_PRODUCTS = "integer dot products"
_HALVES = "float16 arithmetic"
# By numpy's names, on Arm and on x86.
_FEATURES = {_DOT_PRODUCTS: ("ASIMDDP", "AVX512VNNI"), _HALVES: ("ASIMDHP", "AVX512FP16")}
_WITHOUT = {
    _DOT_PRODUCTS: "With dot products, a phone gains more from int8 and dynamic over float than is seen here.",
    _HALVES: "A phone that is told to compute in float16 runs the float, float16 and weight-only files faster.",
}
_UNSEEN_DOT_PRODUCTS = "Some recent x86 processors have them as AVX-VNNI, which numpy does not detect."


def _detected() -> Mapping[str, bool]:
    """numpy finds these to choose its own kernels. Its module moved in numpy 2."""
    for module in ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath"):
        with suppress(ImportError, AttributeError):
            return importlib.import_module(module).__cpu_features__
    return {}


def this_processor() -> Processor:
    return describe(platform.machine(), _detected())


def describe(architecture: str, detected: Mapping[str, bool]) -> Processor:
    """`detected` says, by numpy's names, which sets of instructions it has."""
    if not any(detected.values()):
        return Processor(architecture, (), (), "It is not known which of a phone's instructions this processor has.")
    has = tuple(feature for feature, names in _FEATURES.items() if any(map(detected.get, names)))
    lacks = tuple(feature for feature in _FEATURES if feature not in has)
    facts = [f"has {' and '.join(has)}"] * bool(has) + [f"lacks {' and '.join(lacks)}"] * bool(lacks)
    sentences = [f"This {architecture} processor {', but '.join(facts)}; recent phones have both."]
    for feature in lacks:
        sentences.append(_WITHOUT[feature])
        sentences += [_UNSEEN_DOT_PRODUCTS] * (feature == _DOT_PRODUCTS and detected.get("AVX2", False))
    if _DOT_PRODUCTS in has:
        sentences.append("A Raspberry Pi 4 or an old phone has no dot products, and gains less from int8 and dynamic.")
    return Processor(architecture, has, lacks, " ".join(sentences))
