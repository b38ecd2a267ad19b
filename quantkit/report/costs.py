"""Where a model's bytes, arithmetic and RAM go, as text that the terminal, the report and a notebook share."""

from collections.abc import Sequence

from quantkit.errors import listed
from quantkit.report.wording import size_text
from quantkit.results.footprint import Footprint, Peak
from quantkit.results.model import Inspection, OpInfo

COST_HEADERS = ("At", "Op", "Input", "Output", "Weights", "MACs", "Live RAM")
SIGNATURE_HEADERS = ("Signature", "MACs", "Live RAM")
PEAK_HEADERS = ("Tensor", "Type", "Shape", "Bytes", "Name")
# A decoder has a hundred caches alive at its peak.
_MOST_TENSORS = 8
_MOST_SHAPES = 3


def bytes_text(count: int) -> str:
    return f"{count} B" if count < 1000 else size_text(count)


def count_text(count: int) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def cost_rows(ops: Sequence[OpInfo], named: bool = False) -> list[tuple[str, ...]]:
    return [
        (
            op.at,
            op.type,
            listed(map(shape_text, op.input_shapes), _MOST_SHAPES),
            listed(map(shape_text, op.output_shapes), _MOST_SHAPES),
            bytes_text(op.weight_bytes) if op.weight_bytes else "",
            count_text(op.multiply_adds) if op.multiply_adds else "",
            bytes_text(op.live_bytes or 0),
            *([op.name] if named else []),
        )
        for op in ops
    ]


def signature_rows(footprint: Footprint) -> list[tuple[str, ...]]:
    """None for a model with one signature, whose totals say the same."""
    costs = footprint.signatures if len(footprint.signatures) > 1 else ()
    return [(cost.signature or "", count_text(cost.multiply_adds), bytes_text(cost.live_bytes)) for cost in costs]


def peak_rows(peak: Peak) -> list[tuple[str, ...]]:
    shown, rest = peak.tensors[:_MOST_TENSORS], peak.tensors[_MOST_TENSORS:]
    rows: list[tuple[str, ...]] = [(t.role, t.dtype, shape_text(t.shape), str(t.size_bytes), t.name) for t in shown]
    if rest:
        rows.append((f"{len(rest)} more", "", "", str(sum(tensor.size_bytes for tensor in rest)), ""))
    return rows


def peak_heading(peak: Peak) -> str:
    """It leads to the table of tensors, in which the op's output has its name."""
    return f"The peak is at {peak.type} {peak.at}, with {peak.live_bytes} bytes alive:"


def total_sentences(inspection: Inspection) -> list[str]:
    footprint = inspection.footprint
    call = "a call of the dearest signature" if len(footprint.signatures) > 1 else "one call"
    sentences = [
        f"{len(inspection.ops)} ops, {size_text(inspection.size_bytes)}.",
        f"Weights and other constants: {bytes_text(footprint.weight_bytes)}.",
        f"Multiply-adds (MACs): {count_text(footprint.multiply_adds)} in {call}.",
    ]
    if footprint.peak:
        sentences.append(f"Live RAM: at most {bytes_text(footprint.peak.live_bytes)}, without the runtime's own.")
    if footprint.state_bytes:
        sentences.append(f"State: {bytes_text(footprint.state_bytes)} more, which stays between calls.")
    return [*sentences, *footprint.caveats]


def beyond_peak(footprint: Footprint, arena_bytes: int | None) -> str:
    """What else is in Micro's arena, as a sentence. It is empty if the arena was not measured."""
    rest = (arena_bytes or 0) - (footprint.peak.live_bytes if footprint.peak else 0) - footprint.state_bytes
    if rest <= 0:
        return ""
    state = f"The model's state takes {footprint.state_bytes} bytes. " if footprint.state_bytes else ""
    return f"{state}The other {rest} bytes are Micro's own records, and gaps between tensors."
