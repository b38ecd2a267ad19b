"""The summary's lines on the C files."""

from typing import Any

from quantkit.cli.terminal import show
from quantkit.results.firmware import CArray


def c_array_fields(written: CArray | None) -> dict[str, Any]:
    """For the JSON."""
    return {"c_array": written.to_dict() if written else None}


def show_c_array(written: CArray | None) -> None:
    if written is None:
        return
    names = f", with {written.class_names} class name(s)" if written.class_names else ""
    show(f"Wrote {written.source} and {written.header}{names}.")
    if written.class_names_skipped:
        show(f"The header has NO CLASS NAMES: {written.class_names_skipped}.")
    test = written.self_test
    if test is None:
        show(f"The header has NO SELF-TEST: {written.self_test_skipped}.")
        return
    show(f"Its self-test noticed {test.faults_noticed} of {test.faults_planted} faults planted in the weights.")
    if test.expected_from != "micro":
        show("It expects LiteRT's outputs, since Micro was not run.")
    if left_out := [str(position) for position, tolerance in enumerate(test.tolerances) if tolerance is None]:
        show(f"It does not compare output {', '.join(left_out)}, which no tolerance would cover.")
