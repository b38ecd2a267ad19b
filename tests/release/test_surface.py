"""A program written against any release keeps working: each recorded fact still holds."""

from pathlib import Path

import pytest

from tests.release import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/python.txt"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def lost(recorded, facts):
    promised = recorded.read_text().splitlines()
    assert promised
    return sorted(set(promised) - set(facts))


def test_names_arguments_and_result_fields(release):
    assert lost(release / "python.txt", surface.python_facts()) == []


def test_flags_and_their_choices(release):
    unlisted = lost(release / "flags.txt", surface.flag_facts())
    assert [fact for fact in unlisted if not surface.still_accepted(fact)] == []


@pytest.mark.slow
def test_json_fields_exit_codes_and_files(release, tmp_path):
    assert lost(release / "commands.txt", surface.command_facts(tmp_path, release / "cnn.tflite")) == []
