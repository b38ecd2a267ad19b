"""The accuracy that a user asks for."""

from quantkit.calibration.errors import QuantkitError
from quantkit.comparison.result import Comparison


def missed_budgets(comparison: Comparison, min_sqnr: float | None, max_drop: float | None) -> list[str]:
    missed = []
    if min_sqnr is not None and not comparison.sqnr_db >= min_sqnr:
        missed.append(f"The worst output is at {comparison.sqnr_db:.1f} dB, below --min-sqnr {min_sqnr:g}.")
    if max_drop is not None:
        if comparison.float_top1 is None or comparison.quantized_top1 is None:
            raise QuantkitError("--max-drop needs labels and an output of class scores. Add labels, or use --min-sqnr.")
        drop = comparison.float_top1 - comparison.quantized_top1
        if not drop <= max_drop + 1e-9:
            missed.append(f"Top-1 fell by {drop:.2f} points, more than --max-drop {max_drop:g}.")
    return missed
