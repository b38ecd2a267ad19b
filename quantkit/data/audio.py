"""WAV and FLAC files, resampled and cut for an input that takes a waveform or its features."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.data.feature_settings import STANDARDIZED, WHISPER, FeatureSettings
from quantkit.data.features import WHISPER_RATE, Features, features_for, takes_whisper_features
from quantkit.data.options import MAX_SAMPLE_RATE
from quantkit.data.reading import Reading
from quantkit.data.records import Calls, Unreadable
from quantkit.errors import Kind, QuantkitError
from quantkit.kernels import Array
from quantkit.runtime.program import Port

try:
    import soundfile
    import soxr
except ImportError as missing:
    raise QuantkitError('Reading audio needs an extra. From a clone of quantkit: pip install ".[audio]"') from missing

USUAL_RATE = 16_000
"""That of most speech models."""
MAX_SECONDS = 60
"""Where a file is cut when the model sets no length, which bounds the memory of one sample."""
_RATES = range(1, MAX_SAMPLE_RATE + 1)
# A recorder that writes to a pipe cannot know the length, and puts 2 or 4 GiB, or a little less, in the header.
_UNKNOWN_LENGTH = 0x7FFF0000
# As in wav2vec2's own preprocessing.
_MIN_VARIANCE = 1e-7
_COMMON_RATES = (8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_CUT = (
    "Some recordings are longer than the {:.3g} s that the model takes, and were cut there. The rest of their words "
    "count as errors of both models."
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audio:
    """How to prepare recordings for one input."""

    rate: int
    length: int | None
    """None where the model takes any length."""
    channels: int
    channels_first: bool
    integers: bool
    """Whether the input takes 16-bit PCM, rather than values from -1 to 1."""
    streaming: bool
    """Whether a file becomes a sequence of calls."""
    features: Features | None = None
    standardizes: bool = False
    """Whether each recording is brought to a mean of 0 and a variance of 1."""
    on_cut: Callable[[float], None] = lambda seconds: None
    """Is told if a recording is longer than what is read."""

    def read(self, path: Path) -> Array | Calls:
        """The start of a recording as one call's input or, for a streaming model, all of it as a sequence of calls."""
        most = self.length if self.length and not self.streaming else MAX_SECONDS * self.rate
        wave = self._wave(path, most)
        if self.features:
            calls = self.features.of(wave[:, 0])
            return Calls(calls) if self.streaming else calls[0]
        if self.standardizes:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + _MIN_VARIANCE)
        length = self.length or len(wave)
        silence = -len(wave) % length
        wave = np.pad(wave, ((0, silence), (0, 0)))
        if self.integers:
            wave = np.clip(np.rint(wave * 32768), -32768, 32767).astype(np.int16)
        pieces = wave.reshape(-1, length, self.channels)
        if self.channels == 1:
            pieces = pieces[..., 0]
        elif self.channels_first:
            pieces = pieces.swapaxes(1, 2)
        return Calls(pieces) if self.streaming else pieces[0]

    def _wave(self, path: Path, most: int) -> Array:
        """Up to `most` frames at the model's rate, as [frames, channels]."""
        try:
            with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
                rate = file.samplerate
                if rate not in _RATES:
                    raise Unreadable(f"its sample rate is {rate}")
                # A little more than is needed, so that the resampler sees no false end.
                frames = math.ceil(most * rate / self.rate) + rate // 10
                wave = file.read(frames, "float32", always_2d=True)
                if len(wave) < math.ceil(most * rate / self.rate) and _is_cut_short(path):
                    raise Unreadable("it is cut short: its header promises more audio than it holds")
        except (soundfile.SoundFileError, OSError, ValueError) as error:
            raise Unreadable("it is not a whole WAV or FLAC file") from error
        if not np.isfinite(wave).all():
            raise Unreadable("it holds NaN or infinity")
        if wave.shape[1] != self.channels:
            wave = np.repeat(wave.mean(axis=1, keepdims=True), self.channels, axis=1)
        if rate != self.rate:
            wave = soxr.resample(wave, rate, self.rate)
        if not len(wave):
            raise Unreadable("it is empty")
        if len(wave) > most:
            self.on_cut(most / self.rate)
        return wave[:most]

    def suspect(self, path: Path) -> bool:
        """Whether the header is wrong, which is far quicker to see than decoding the file."""
        return _rate_of(path) is None or _is_cut_short(path)


def _is_cut_short(path: Path) -> bool:
    """Whether a WAV file ends before its audio should. libsndfile reads what is there and says nothing."""
    with path.open("rb") as file:
        if file.read(12)[:4] != b"RIFF":
            return False
        while len(head := file.read(8)) == 8:
            size = int.from_bytes(head[4:], "little")
            if head[:4] == b"data":
                return path.stat().st_size - file.tell() < size < _UNKNOWN_LENGTH
            file.seek(size + size % 2, os.SEEK_CUR)
    return False


def _rate_of(path: Path) -> int | None:
    """None if the file is empty or is not audio."""
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            return file.samplerate if file.frames else None
    except (soundfile.SoundFileError, OSError):
        return None


def audio_for(reading: Reading, some_files: list[Path]) -> Audio:
    """How to prepare recordings for the input. `some_files` are opened only to learn their sample rates."""
    port = reading.port
    settings = _feature_settings(reading)
    kind = settings and settings.kind
    rate = WHISPER_RATE if kind == WHISPER else _model_rate(reading, some_files)
    features = features_for(port, settings, rate) if settings and kind != STANDARDIZED else None
    if features:
        length, channels, channels_first = features.frames and features.samples_for(features.frames)[1], 1, False
    else:
        length, channels, channels_first = _geometry(port)
    others = [value for value in reading.constants if value in _COMMON_RATES and value != length]
    if others and rate not in others and not reading.options.sample_rate:
        reading.warn(
            Kind.SAMPLES,
            f"Another input is set to {others[0]:.0f}, but the audio was read at {rate} Hz. If that input is the "
            f"sample rate, give --sample-rate {others[0]:.0f} too.",
        )
    integers = port.dtype in ("int16", "int32") and not port.scale
    # A fused LSTM has state too, but takes a whole sequence in one call.
    streaming = reading.program.is_stateful and reading.program.state != "tensors"
    _log.info("Audio is read at %d Hz, %s values to a call.", rate, length or "all")

    def on_cut(seconds: float) -> None:
        if reading.transcribed and reading.options.labels is not None:
            reading.warn(Kind.LABELS, _CUT.format(seconds))

    return Audio(rate, length, channels, channels_first, integers, streaming, features, kind == STANDARDIZED, on_cut)


def _feature_settings(reading: Reading) -> FeatureSettings | None:
    given = reading.options.features
    if given is None and takes_whisper_features(reading.port):
        reading.note(f"The input {reading.port.name} has the shape of Whisper's features, so the audio became those.")
        given = WHISPER
    settings = None if given is None else FeatureSettings.parse(given)
    if settings and settings.kind == WHISPER and reading.options.sample_rate not in (None, WHISPER_RATE):
        raise QuantkitError(f"Whisper's features are taken at {WHISPER_RATE} Hz. Leave out --sample-rate.")
    return settings


def _geometry(port: Port) -> tuple[int | None, int, bool]:
    """The length, the number of channels, and whether the channels come first."""
    sizes = port.intended_shape
    has_batch_axis = len(sizes) > 1 and port.shape[0] == 1 and any(size != 1 for size in sizes[1:])
    match [size for size in (sizes[1:] if has_batch_axis else sizes) if size != 1]:
        case [length]:
            return length, 1, False
        case [length, 2]:
            return length, 2, False
        case [2, length]:
            return length, 2, True
    raise QuantkitError(
        f"The input {port.name} takes {list(port.shape_signature)}, which is not a waveform. Name its "
        "features with --features, or compute them in a function: --data file.py:function."
    )


def _model_rate(reading: Reading, some_files: list[Path]) -> int:
    """The user's rate, or else the one in the model's metadata, or else the usual one."""
    if reading.options.sample_rate:
        return reading.options.sample_rate
    if reading.hints.sample_rate in _RATES:
        return reading.hints.sample_rate
    if any(_rate_of(path) not in (None, USUAL_RATE) for path in some_files if path.is_file()):
        reading.warn(
            Kind.SAMPLES,
            f"The model does not say its sample rate, so the audio was resampled to {USUAL_RATE} Hz. If it was "
            "trained on another, give --sample-rate.",
        )
    return USUAL_RATE
