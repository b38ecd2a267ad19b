"""Results, as people read them."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from quantkit.cli.budgets import show_budgets
from quantkit.cli.comparing import show_comparison
from quantkit.cli.deployment import show_deployment, show_peak
from quantkit.cli.terminal import each_member, show, show_table
from quantkit.errors import listed
from quantkit.graph.names import short_name
from quantkit.passes.ending import CutOff
from quantkit.recipe import INTEGER_SCHEMES, MIXED
from quantkit.report import costs
from quantkit.report.tables import RESCUE_HEADERS, kinds, rescue_rows
from quantkit.report.wording import size_text
from quantkit.results.model import MOSTLY_INTEGER, CacheInfo, Inspection, OpInfo, PortInfo, QuantizedModel, Rescue


def show_quantized(result: QuantizedModel, path: str) -> None:
    show(f"Wrote {path}: {size_text(result.size_bytes)}, from {size_text(result.float_bytes)}.{_surprises(result)}")
    for model in each_member(result):
        # A language model's runtime reads the scales of its dozens of ports itself.
        _show_one_model(model, shows_ports=result.cache is None)


def _surprises(result: QuantizedModel) -> str:
    """How the file differs from what was asked for, as sentences to append."""
    found = []
    rescue = result.rescue
    is_static = result.recipe.scheme in (*INTEGER_SCHEMES, MIXED)
    work = rescue.integer_work if rescue and rescue.regions and is_static else None
    if rescue and rescue.scheme:
        found.append(" It is a dynamic-range model, not int8.")
    elif work is not None and work < MOSTLY_INTEGER:
        found.append(f" Only {work:.0f}% of its arithmetic has integer activations.")
    if result.damaged:
        found.append(" It is DAMAGED.")
    if result.budgets and not result.budgets.met:
        found.append(" It DOES NOT FIT the budget.")
    return "".join(found)


def _show_one_model(result: QuantizedModel, shows_ports: bool) -> None:
    counts = Counter(op.precision for op in result.ops)
    show(f"Ops: {listed(f'{count} {precision}' for precision, count in counts.most_common())}.")
    if result.int8_work is not None and (len(counts) > 1 or result.int8_work < 100):
        show(f"Arithmetic: {result.int8_work:.0f}% of the multiplications are int8.")
    if result.cache:
        show(_cache_sentence(result.cache))
    if result.samples:
        more = result.samples_available and result.samples_available > result.samples
        show(f"Samples: {result.samples}" + (f" of {result.samples_available}; --samples 0 uses all." if more else "."))
    for note in result.notes:
        show(note)
    show()
    _show_reasons("Not as asked", [op for op in result.ops if op.reason])
    if shows_ports and any(port.scale for port in (*result.inputs, *result.outputs)):
        show("The application must convert: real = scale * (stored - zero point)")
        _show_ports(result.inputs, result.outputs)
    for cut in result.cut_off:
        _show_cut(cut)
    for split in result.split_outputs:
        show(f"The output {split.name} is now {listed(split.parts, len(split.parts))}.")
        show(f"To get it back, convert each part to real values, and concatenate them along axis {split.axis}.")
        show()
    if result.steps:
        rows = [(step.name, f"{step.gain_db:+.1f}", step.outcome) for step in result.steps]
        show_table(("Technique", "Gain (dB)", ""), rows, numeric=[1])
    if result.rescue and (result.rescue.regions or result.rescue.scheme):
        _show_rescue(result.rescue)
    if result.rescue_skipped:
        show(f"The rescue was skipped: {result.rescue_skipped}.")
    if result.comparison:
        which = "that were set aside" if result.comparison.held_out else "that also set the ranges"
        show(f"Checked on {result.comparison.samples} sample(s) {which}, with {result.comparison.runtime}:")
        show_comparison(result.comparison)
    show_deployment(result)
    if result.budgets:
        show_budgets(result.budgets)


def _cache_sentence(cache: CacheInfo) -> str:
    before = f", from {size_text(cache.float_bytes)}" if cache.float_bytes != cache.size_bytes else ""
    sentence = f"Caches: {size_text(cache.size_bytes)} in {cache.dtype} for {cache.tokens} tokens{before}."
    if cache.is_slower:
        return f"{sentence} Decoding is SLOWER on this computer: {cache.slowdown:.2f} times as long as without --cache."
    return sentence + " Decoding is no slower on this computer than without --cache." * (cache.slowdown is not None)


def _show_cut(cut: CutOff) -> None:
    counts = Counter(cut.ops)
    ops = listed((f"{count} {kind}" for kind, count in counts.items()), len(counts))
    show(f"The model now ends at {listed(cut.reads, len(cut.reads))}.")
    show(f"The application must compute {listed(cut.gave) or 'the rest'} from that, as these ops did: {ops}.")
    show(f"`quantkit inspect` on the float model lists them in order, from {cut.first} on.")
    show()


def _show_rescue(rescue: Rescue) -> None:
    show(f"Rescued from a model in which {rescue.before.clause}. --no-rescue gives that model.")
    rows = [(short_name(name), *rest) for name, *rest in rescue_rows(rescue)]
    if rows:
        show_table(RESCUE_HEADERS, rows, numeric=[1, 3, 4, 5], name=0)


def show_inspection(inspection: Inspection) -> None:
    _show_ports(inspection.inputs, inspection.outputs)
    rows = [
        (op.at, op.type, op.precision, op.weight_bits, _scale(op.scale), op.zero_point, op.name)
        for op in inspection.ops
    ]
    show_table(("At", "Op", "Precision", "Weight bits", "Scale", "Zero point", "Name"), rows, [3, 4, 5], name=6)
    show_table(costs.COST_HEADERS, costs.cost_rows(inspection.ops), numeric=[4, 5, 6])
    if signatures := costs.signature_rows(inspection.footprint):
        show_table(costs.SIGNATURE_HEADERS, signatures, numeric=[1, 2])
    if inspection.footprint.peak:
        show_peak(inspection.footprint.peak)
    for sentence in costs.total_sentences(inspection):
        show(sentence)
    for title, names in (("Metadata", inspection.metadata), ("Appended files", inspection.attachments)):
        if names:
            show(f"{title}: {listed(names)}.")
    if inspection.would_stay_float:
        show()
        _show_reasons("Would stay float", inspection.would_stay_float)
    else:
        show("Nothing in the graph keeps an op in float.")


def _scale(scale: float | None) -> str:
    return "" if scale is None else f"{scale:.9g}"


def _show_ports(inputs: Sequence[PortInfo], outputs: Sequence[PortInfo]) -> None:
    rows = [
        (side, port.signature, port.name, port.dtype, list(port.shape), _scale(port.scale), port.zero_point)
        for side, ports in (("input", inputs), ("output", outputs))
        for port in ports
    ]
    show_table(("", "Signature", "Name", "Type", "Shape", "Scale", "Zero point"), rows, numeric=[5, 6])


def _show_reasons(title: str, ops: Sequence[OpInfo]) -> None:
    groups: dict[tuple[str, str], list[OpInfo]] = defaultdict(list)
    for op in ops:
        groups[op.precision, op.reason].append(op)
    rows = []
    for (precision, reason), members in groups.items():
        subject = f"{members[0].type} {short_name(members[0].name, 32)}" if len(members) == 1 else kinds(members)
        rows.append((subject, precision, reason))
    if rows:
        show_table((title, "Precision", "Because"), rows)
