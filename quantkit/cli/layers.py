"""A diagnosis, as people read it."""

from quantkit.cli.terminal import show, show_table
from quantkit.errors import listed
from quantkit.report.wording import figure_text
from quantkit.results.diagnosis import Diagnosis

_RANKED = 10


def show_diagnosis(diagnosis: Diagnosis) -> None:
    show(f"Layers, on {diagnosis.samples} samples. SQNR in dB, with the error built up so far and with its own alone:")
    rows = [
        (
            *(layer.at, layer.type, layer.precision, figure_text(layer.sqnr_db), figure_text(layer.own_sqnr_db)),
            *(figure_text(layer.clipped, ".2f", "%"), figure_text(layer.range_used, ".0f", "%"), layer.name),
        )
        for layer in diagnosis.layers
    ]
    show_table(("At", "Op", "Precision", "Built up", "Own", "Clipped", "Range used", "Name"), rows, range(3, 7), name=7)
    if diagnosis.unmatched:
        show(f"{diagnosis.unmatched} layer(s) of the float model were not found in the quantized one.")
    if diagnosis.unranked:
        show(f"{diagnosis.unranked} group(s) of ops are not ranked: they were measured only with their neighbours.")
    if not diagnosis.sensitivities:
        show("Nothing that was matched is quantized, so there is nothing to rank.")
        return
    show("Most harmful first. The worst output's SQNR in dB, with nothing else quantized:")
    ranked = list(enumerate(diagnosis.sensitivities[:_RANKED], 1))
    rows = [
        (
            *(str(place), listed(group.at, 2), group.type, figure_text(group.sqnr_db)),
            *(figure_text(group.weights_sqnr_db), figure_text(group.activations_sqnr_db), group.cause, group.name),
        )
        for place, group in ranked
    ]
    show_table(("", "At", "Op", "Both", "Weights", "Activations", "Cause", "Name"), rows, numeric=[0, 3, 4, 5], name=7)
    for place, group in ranked:
        if group.cause:
            show(f"{place}. {group.type}, {group.cause}. {group.explanation}")
            show(f"   {group.remedy}")
