from dataclasses import replace

import pytest

from quantkit import Samples
from quantkit.data.output_classes import output_classes
from quantkit.runtime.program import Entry, Port, Program

NAMES = {0: "cat", 1: "dog", 2: "fox"}


def giving(*shapes, dtype="float32"):
    return Program("", (Entry(None, 0, (), tuple(Port("y", dtype, shape, shape) for shape in shapes)),))


@pytest.mark.parametrize(
    ("program", "fits"),
    [
        (giving((1, 3)), True),
        (giving((1,), dtype="int32"), True),
        (giving((1, 7, 2100)), True),
        (giving((1, 10, 6), (1, 10)), True),
        (giving((1, 5)), False),
        (giving((1, 2)), False),
        (giving((1, 50, 4)), False),
        (giving((1, 896, 16), (1, 896, 4)), False),
    ],
)
def test_names_are_used_only_where_their_places_are_known(program, fits):
    found = output_classes(program, Samples("x.npy", class_names=NAMES))
    assert (found.names, bool(found.skipped)) == ((NAMES, False) if fits else ({}, True))


def test_the_users_names_come_before_the_models_and_those_before_a_data_sets(tmp_path):
    data = tmp_path / "data.yaml"
    data.write_text("train: images\nnames: [a, b, c]\n")
    labelled = replace(giving((1, 3)), attachments=(("labels.txt", b"x\ny\nz\n"),))
    assert output_classes(labelled, Samples(data, class_names=NAMES)).names == NAMES
    assert output_classes(labelled, data).names == output_classes(labelled, None).names == {0: "x", 1: "y", 2: "z"}
    assert output_classes(giving((1, 7, 2100)), data).names == {0: "a", 1: "b", 2: "c"}
    assert "data.yaml" in output_classes(giving((1, 84, 2100)), data).skipped


def test_folders_give_no_order(tmp_path):
    for name in NAMES.values():
        (tmp_path / name).mkdir()
    assert not output_classes(giving((1, 3)), tmp_path).names
