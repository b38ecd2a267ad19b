import io
import struct
import zipfile

import pytest

from quantkit import QuantkitError
from quantkit.formats.bundle import open_bundle
from tests.language.bundles import litertlm, sections, task, task_members
from tests.language.decoders import tokenizer_json

FIRST, SECOND = b"....TFL3 the first model", b"....TFL3 the second"


def rewritten(model, replacements):
    target = io.BytesIO()
    with open_bundle(model) as (bundle, _):
        bundle.write(replacements, target)
    return target.getvalue()


def extracted(model):
    found = {}
    with open_bundle(model) as (bundle, _):
        for name in bundle.models:
            bundle.extract(name, file := io.BytesIO())
            found[name] = file.getvalue()
    return found


@pytest.mark.parametrize("zeros", [0, 2, 4])
def test_a_task_keeps_its_other_members_stored_and_aligned(zeros):
    members = {"a.tflite": FIRST, "geometry.binarypb": b"odd", "bé.tflite": SECOND, "empty": b""}
    assert extracted(task(members, zeros)) == {"a.tflite": FIRST, "bé.tflite": SECOND}
    content = rewritten(task(members, zeros), {"a.tflite": b"short"})
    assert list(task_members(content).items()) == list((members | {"a.tflite": b"short"}).items())
    assert content.index(b"PK") == zeros
    for member in zipfile.ZipFile(io.BytesIO(content)).infolist():
        lengths = struct.unpack_from("<HH", content, member.header_offset + 26)
        assert (member.header_offset + 30 + sum(lengths)) % 16 == 0
        assert member.compress_type == zipfile.ZIP_STORED


def test_a_task_inside_a_task():
    untouched = task({"c.tflite": FIRST})
    outer = task({"hands.task": task({"a.tflite": FIRST, "b.tflite": SECOND}), "other.task": untouched})
    assert list(extracted(outer)) == ["hands.task/a.tflite", "hands.task/b.tflite", "other.task/c.tflite"]
    members = task_members(rewritten(outer, {"hands.task/b.tflite": b"new"}))
    assert task_members(members["hands.task"]) == {"a.tflite": FIRST, "b.tflite": b"new"}
    assert members["other.task"] == untouched


def test_an_archive_without_models_is_no_bundle():
    with open_bundle(task({"notes.txt": b"hello"})) as opened:
        assert opened is None


def test_a_litertlm_keeps_its_other_sections(tmp_path):
    path = litertlm(tmp_path, FIRST, AUX=SECOND)
    assert extracted(path) == {"aux": SECOND, "prefill_decode": FIRST}
    longer = FIRST * 1000
    content = rewritten(path, {"prefill_decode": longer})
    expected = [(kind, items, longer if old == FIRST else old) for kind, items, old in sections(path.read_bytes())]
    assert sections(content) == expected
    assert content[:24] == path.read_bytes()[:24]
    assert content == rewritten(path, {"prefill_decode": longer})


@pytest.mark.parametrize(
    ("start", "read"), [({"token_ids": {"ids": [1]}}, (1,)), ({"token_str": "<s>"}, "<s>"), (None, ())]
)
def test_a_litertlm_gives_its_tokenizer_and_start_token(tmp_path, start, read):
    with open_bundle(litertlm(tmp_path, FIRST, {"start_token": start})) as (bundle, _):
        assert (bundle.tokenizer().content, bundle.language().start) == (tokenizer_json(), read)


@pytest.mark.parametrize(("start", "read"), [(b"\x20\x07", (7,)), (b"\x32\x03<s>", "<s>"), (b"", None)])
def test_a_task_gives_its_start_and_stop_tokens(start, read):
    pytest.importorskip("litert_lm_builder")
    with open_bundle(task({"TF_LITE_PREFILL_DECODE": FIRST, "METADATA": start + b"\x2a\x04</s>"})) as (bundle, _):
        assert (bundle.language().start, bundle.language().stops) == (read, ("</s>",))


@pytest.mark.parametrize("length", [10, 40, 20000, -1])
def test_a_cut_litertlm_is_named(tmp_path, length):
    with pytest.raises(QuantkitError, match="cut short"):
        extracted(litertlm(tmp_path, FIRST).read_bytes()[:length])


def test_a_cut_task_is_named():
    with pytest.raises(QuantkitError, match="damaged or cut"):
        extracted(task({"a.tflite": FIRST})[:-30])
