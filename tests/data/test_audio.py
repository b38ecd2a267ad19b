import sys
from dataclasses import replace

import numpy as np
import pytest

from quantkit.data.options import Arguments
from quantkit.errors import QuantkitError
from tests.data.feeding import entry, feed, port, program, program_of, values

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")
MODEL = program((1, 1600))


def tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 16000, "PCM_16", 1),
        ("a.WAV", 8000, "PCM_U8", 1),
        ("a.wav", 44100, "PCM_24", 2),
        ("a.wav", 48000, "FLOAT", 6),
        ("a.flac", 22050, "PCM_16", 2),
    ],
)
def test_any_rate_width_and_channel_count(tmp_path, name, rate, subtype, channels):
    soundfile.write(tmp_path / name, np.tile(tone(rate, 0.5)[:, None], channels), rate, subtype)
    samples = feed(tmp_path, MODEL)
    np.testing.assert_allclose(values(samples)[0, 50:], tone(16000, 0.1)[50:], atol=0.015)
    assert any("sample_rate=" in warning for warning in samples.warnings) == (rate != 16000)


def test_a_short_file_is_padded_and_a_broken_one_named(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000, 0.1), 8000, "FLOAT")
    (tmp_path / "b.wav").write_bytes(b"RIFF")
    samples = feed(tmp_path, program((1, 1600, 1)), sample_rate=8000)
    np.testing.assert_array_equal(values(samples).ravel(), np.pad(tone(8000, 0.1), (0, 800)).astype(np.float32))
    (warning,) = samples.warnings
    assert "b.wav" in warning


def test_kinds_of_input(tmp_path):
    wave = np.arange(-2000, 2000, dtype=np.int16)
    soundfile.write(tmp_path / "a.wav", wave, 16000)
    np.testing.assert_array_equal(values(feed(tmp_path, program((1, 1600), "int16")))[0], wave[:1600])
    for shape in ((-1,), (1, -1), (-1, -1), (-1, 4000), (1, 1, 4000)):
        np.testing.assert_array_equal(values(feed(tmp_path, program(shape))).ravel(), wave / 32768)
    (sequence,) = feed(tmp_path, program((1, 1000), state="variables"))
    np.testing.assert_array_equal(values([sequence]), wave.reshape(4, 1000) / 32768)
    with pytest.raises(QuantkitError, match="not a waveform"):
        feed(tmp_path, program((1, 49, 10, 1)))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.wav").touch()
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.delitem(sys.modules, "quantkit.data.audio", raising=False)
    with pytest.raises(QuantkitError, match=r"\.\[audio\]"):
        feed(tmp_path, MODEL)


WITH_RATE = program_of(entry(port("rate", (1,), "int32"), port("wave", (1600, 1))))


@pytest.mark.parametrize("form", ["python", "numpy", "named", "unnamed"])
def test_recordings_beside_a_constant_sample_rate(tmp_path, form):
    for name in ("a.wav", "b.wav"):
        soundfile.write(tmp_path / name, tone(16000, 0.1), 16000, "FLOAT")
    source = {
        "python": {"rate": 16000, "wave": tmp_path},
        "numpy": {"rate": np.int32(16000), "wave": tmp_path},
        "named": Arguments(("rate=16000", f"wave={tmp_path}")),
        "unnamed": Arguments((str(tmp_path), "rate=16000")),
    }[form]
    samples = list(feed(source, WITH_RATE))
    assert repr(values(samples, 0)) == "array([16000, 16000], dtype=int32)"
    np.testing.assert_allclose(values(samples[1:], 1).ravel(), tone(16000, 0.1), atol=1e-7)


def test_a_constant_goes_to_every_call_of_a_stream_and_must_suit_the_audio(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16000, 0.3), 16000)
    samples = feed({"wave": tmp_path, "rate": 8000}, replace(WITH_RATE, state="variables"))
    assert values(samples, 0).tolist() == [8000] * 3
    assert "sample_rate=8000" in samples.warnings[0]
    with pytest.raises(QuantkitError, match="int32 cannot"):
        feed({"wave": tmp_path, "rate": 0.5}, WITH_RATE)
    with pytest.raises(QuantkitError, match='"INPUT": NUMBER'):
        feed(tmp_path, WITH_RATE)


def test_a_truncated_recording_is_named_unless_it_holds_all_that_is_needed(tmp_path):
    soundfile.write(tmp_path / "whole.wav", tone(16000, 0.5), 16000)
    content = (tmp_path / "whole.wav").read_bytes()
    (tmp_path / "cut.wav").write_bytes(content[:2000])
    (tmp_path / "long enough.wav").write_bytes(content[:9000])
    (tmp_path / "piped.wav").write_bytes(content[:40] + b"\xff" * 4 + content[44:2000])
    samples = feed(tmp_path, MODEL)
    assert [sample.name for sample in samples] == ["long enough.wav", "piped.wav", "whole.wav"]
    assert "cut.wav (it is cut short" in samples.warnings[0]
