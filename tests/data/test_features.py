"""Audio files as spectral features, against the libraries that define them."""

import numpy as np
import pytest

from quantkit import QuantkitError, Samples
from quantkit.data.feed import Feed
from tests.data.feeding import feed, program, values

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")
RATE = 16_000


@pytest.fixture
def clip(tmp_path):
    """A second of a rising tone that swells, in noise."""
    time = np.arange(RATE) / RATE
    wave = np.float32(0.4 * time * np.sin(3000 * time**2) + 0.01 * np.random.default_rng(0).normal(size=RATE))
    soundfile.write(tmp_path / "clip.wav", wave, RATE, subtype="FLOAT")
    return tmp_path, wave


def read(clip, shape, features=None):
    return values(feed(clip[0], program(shape), features=features))[0]


@pytest.mark.parametrize("bands", [80, 128])
def test_whispers_features_are_recognized_by_their_shape(clip, bands):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(feature_size=bands)
    (expected,) = extractor(clip[1], sampling_rate=RATE).input_features
    np.testing.assert_allclose(read(clip, (1, bands, 3000)), expected, atol=1e-4)
    np.testing.assert_allclose(read(clip, (1, 3000, bands)), expected.T, atol=1e-4)


def test_standardized_audio_is_wav2vec2s(clip):
    extractor = pytest.importorskip("transformers").Wav2Vec2FeatureExtractor(return_attention_mask=True)
    (expected,) = extractor(clip[1], sampling_rate=RATE, padding="max_length", max_length=20_000).input_values
    np.testing.assert_allclose(read(clip, (1, 20_000), "standardized"), expected, atol=1e-4)


def test_log_mels_and_mfccs_are_librosas(clip):
    librosa = pytest.importorskip("librosa")
    settings = {"y": clip[1], "sr": RATE, "n_fft": 512, "win_length": 401, "hop_length": 300, "n_mels": 40, "fmin": 20}
    stated = "window=401,hop=300,fft=512,bands=40,low=20"
    log_mel = librosa.power_to_db(librosa.feature.melspectrogram(**settings))
    np.testing.assert_allclose(read(clip, (1, *log_mel.shape), f"log-mel:{stated}"), log_mel, atol=2e-3)
    np.testing.assert_allclose(read(clip, (1, -1, 40), f"log-mel:{stated}"), log_mel.T, atol=2e-3)
    mfcc = librosa.feature.mfcc(n_mfcc=13, **settings)
    np.testing.assert_allclose(
        read(clip, (1, *mfcc.shape, 1), f"mfcc:{stated},coefficients=13")[..., 0], mfcc, atol=2e-3
    )


def test_log_mels_and_mfccs_are_tensorflows(clip):
    signal = pytest.importorskip("tensorflow").signal
    magnitudes = np.abs(signal.stft(clip[1], 480, 320).numpy())
    log_mel = np.log(magnitudes @ signal.linear_to_mel_weight_matrix(40, 257, RATE, 20, 4000).numpy() + 1e-6)
    stated = "window=480,hop=320,bands=40,low=20,high=4000,like=tensorflow"
    np.testing.assert_allclose(read(clip, (1, 49, 40), f"log-mel:{stated}"), log_mel, atol=2e-3)
    mfcc = signal.mfccs_from_log_mel_spectrograms(log_mel).numpy()[:, :10]
    np.testing.assert_allclose(read(clip, (1, 490), f"mfcc:{stated},coefficients=10"), mfcc.reshape(-1), atol=2e-3)


@pytest.mark.parametrize("library", ["librosa", "tensorflow"])
@pytest.mark.parametrize("frames", [7, 200])
def test_a_recording_is_cut_or_padded_to_the_frames_that_the_input_takes(clip, library, frames):
    features = f"log-mel:window=400,hop=160,bands=20,like={library}"
    whole, fitted = (read(clip, (1, length, 20), features) for length in (-1, frames))
    same = min(frames, len(whole)) - 2
    assert fitted.shape == (frames, 20)
    # librosa's floor follows the loudest frame, which a cut leaves out.
    loud = whole[:same] > whole.max() - 70
    np.testing.assert_allclose(fitted[:same][loud], whole[:same][loud], atol=1e-4)


def test_the_tone_lies_in_the_band_of_its_frequency(tmp_path):
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 1000 * np.arange(RATE) / RATE), RATE)
    samples = feed(tmp_path, program((1, 80, 3000)))
    # 1 kHz is 15 of Slaney's mels, and 8 kHz is 45.25.
    assert values(samples)[0, :, 50].argmax() == round(15 / 45.25 * 81) - 1
    assert "Whisper's features" in samples.notes[0]


def test_a_cut_is_named_where_it_adds_word_errors(clip):
    for length, kinds in ((8000, ["labels"]), (RATE, [])):
        samples = Feed(Samples(clip[0], labels=["a tone"]), program((1, length)), transcribed=True)
        assert [sample.transcript for sample in samples] == ["a tone"]
        assert [warning.kind for warning in samples.warnings] == kinds


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("spectrogram", "must start with one of"),
        ("log-mel:window=400", "needs the hop, bands"),
        ("whisper:hop=3", "has no setting hop"),
        ("log-mel:window=25ms,hop=160,bands=40", "Lengths are in samples"),
        ("log-mel:window=400,hop=160,bands=40,like=kaldi", "librosa or tensorflow"),
        ("log-mel:window=400,hop=160,bands=40,high=9000", "half the sample rate"),
        ("log-mel:window=400,hop=160,bands=64", "does not hold frames of 64"),
        (None, "Name its features"),
    ],
)
def test_settings_that_cannot_work_are_named(clip, features, message):
    with pytest.raises(QuantkitError, match=message):
        read(clip, (1, 49, 40), features)
