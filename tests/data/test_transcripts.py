"""Labels that are text, as speech data sets ship them."""

import numpy as np
import pytest

from quantkit import QuantkitError, Samples
from quantkit.data.feed import Feed
from tests.data.feeding import program, ramp

TEXTS = ["None", "Hello, world; it's 5 o'clock.", '"No," she said | twice']


def transcripts(source, labels, **options):
    samples = Feed(Samples(source, labels=labels, **options), program((1, 4)), transcribed=True)
    return [sample.transcript for sample in samples]


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for name, row in zip("abc", ramp(3, 4), strict=True):
        np.save(tmp_path / "clips" / f"{name}.npy", row)
    return tmp_path / "clips"


def quoted(text):
    return '"{}"'.format(text.replace('"', '""'))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,text\n", lambda name, text: f"{name}.npy,{quoted(text)}"),
        ("", lambda name, text: f"clips/{name}.npy;{quoted(text)}"),
        ("Recorded in May\n\nTranscription,file_name,\n", lambda name, text: f"{quoted(text)},{name}.npy,"),
        ("client\tpath\tsentence\tvotes\n", lambda name, text: f"x\t{name}.mp3.npy\t{text}\t2".replace(".mp3", "")),
        ("", lambda name, text: f"{name} {text}"),
    ],
    ids=["csv", "semicolons", "title", "common voice", "kaldi"],
)
def test_a_table_gives_each_file_its_whole_text(tmp_path, clips, header, row):
    lines = [row(name, text) for name, text in zip("abc", TEXTS, strict=True)]
    (tmp_path / "labels.txt").write_text(header + "\n".join(reversed(lines)), "utf-16", newline="\r\n")
    assert transcripts(clips, tmp_path / "labels.txt") == TEXTS


def test_a_file_with_no_text_has_no_label(tmp_path, clips):
    (tmp_path / "labels.csv").write_text("file,text\na.npy,42\nb.npy,\n")
    assert transcripts(clips, tmp_path / "labels.csv") == ["42", None, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,text\na.npy,Hello, world\n", "Line 2 .* quotes around"),
        (b"a|Dr. 1|Doctor one\nb|2|two\n", "Which column"),
        (b"file,text\nz.npy,hello\n", "names none of the sample files"),
        (b"file,text\na.npy,caf\xe9\n", "not in UTF-8"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, clips, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(QuantkitError, match=message):
        transcripts(clips, tmp_path / "labels.csv")


def test_a_column_can_be_chosen(tmp_path, clips):
    (tmp_path / "labels.csv").write_text("a|Dr. 1|Doctor one\nb|2|two\n")
    assert transcripts(clips, tmp_path / "labels.csv", label_column=-1) == ["Doctor one", "two", None]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "\n".join(TEXTS) + "\n\n"), ("a.csv", "id,text\n" + "\n".join(f"7,{quoted(text)}" for text in TEXTS))],
)
def test_samples_that_are_no_files_take_their_texts_in_order(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert transcripts(ramp(3, 4), tmp_path / name) == TEXTS


def test_a_number_is_no_transcript():
    with pytest.raises(QuantkitError, match="is not text"):
        transcripts(ramp(3, 4), [1, 2, 3])
