"""The algorithms for an encoder-decoder: a transformer's for its scales, and a language model's for its weights.

There is no search of ranges. An attention goes by its rare large values, so clipping lost wherever it was measured.
"""

from dataclasses import replace
from functools import partial

from quantkit.algorithms.algorithm import Algorithm
from quantkit.algorithms.decoders import ALL_WINDOWS, DecoderTask, decoder_efforts, propose_fitted, propose_rotated
from quantkit.algorithms.efforts import EFFORTS, EQUALIZING, Effort
from quantkit.plan.requests import insists_on_integers, needs_ranges
from quantkit.recipe import Recipe

# One recording's activations take tens of megabytes, and give an encoder's layers over a thousand rows.
_CACHED_BYTES = {"balanced": 5e8, "best": 2e9}


def paired_efforts(task: DecoderTask, recipe: Recipe) -> dict[str, Effort]:
    steps = decoder_efforts(task, has_text=True)["balanced"].steps
    if needs_ranges(recipe):
        # Equalization rewrites the norms, after which nothing can be rotated. And scales come before a fit.
        rotation = Algorithm("rotation", partial(propose_rotated, task, fits=False), trusted=lambda context: True)
        rounding = Algorithm("compensated rounding", partial(propose_fitted, task), work=2)
        # A decoder with dynamic layers of 8 bits has little to gain from the layers that a rotation adds.
        rotates = insists_on_integers(recipe) or recipe.scheme == "int16" or recipe.weight_bits < 8
        steps = (*[rotation] * rotates, *EQUALIZING, rounding)
    return {name: Effort(steps, replace(ALL_WINDOWS, cached_bytes=_CACHED_BYTES[name])) for name in EFFORTS}
