"""Mel spectrograms and their cepstra, as Whisper, librosa and tf.signal compute them. Results are [frame, band].

The three agree on the idea and on hardly any detail, and a model works only with those that it was trained on.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels import Array

# Slaney's mel scale is linear up to this frequency, which is 15 mels, and gains 27 mels for each factor of 6.4 above.
_KNEE_HZ, _KNEE_MELS = 1000.0, 15.0
_MELS_PER_LOG = 27 / np.log(6.4)
_MIN_POWER = 1e-10
# Whisper and librosa cut off what lies this far below a recording's loudest value.
_RANGE_DB = 80.0
# TensorFlow's documentation adds this before the logarithm.
_TENSORFLOW_OFFSET = 1e-6


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """Lengths are in samples, and frequencies in Hz."""

    rate: int
    window: int
    hop: int
    fft: int
    bands: int
    low: float
    high: float


def whisper_log_mel(wave: Array, analysis: Analysis) -> Array:
    padded = np.pad(wave, analysis.fft // 2, mode="reflect")
    return _decibels(_slaney_power(padded, analysis)[:-1]) / 40 + 1


def librosa_log_mel(wave: Array, analysis: Analysis) -> Array:
    """power_to_db(melspectrogram(...))"""
    return _decibels(_slaney_power(np.pad(wave, analysis.fft // 2), analysis))


def tensorflow_log_mel(wave: Array, analysis: Analysis) -> Array:
    """The logarithm of stft's magnitudes times linear_to_mel_weight_matrix. Its triangles are straight in mels."""
    magnitudes = _magnitudes(wave, _hann(analysis.window), analysis)
    edges = np.linspace(_htk_mels(analysis.low), _htk_mels(analysis.high), analysis.bands + 2)
    filters = _triangles(_htk_mels(np.linspace(0, analysis.rate / 2, magnitudes.shape[1])), edges)
    return np.log(magnitudes @ filters + _TENSORFLOW_OFFSET)


def cepstra(log_mel: Array, count: int, is_orthonormal: bool) -> Array:
    """The first coefficients of the DCT-II. TensorFlow scales the very first like the others."""
    bands = log_mel.shape[1]
    basis = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    if is_orthonormal:
        basis[:, 0] /= np.sqrt(2)
    return log_mel @ basis


def _hann(length: int) -> Array:
    return np.hanning(length + 1)[:-1]


def _magnitudes(wave: Array, taper: Array, analysis: Analysis) -> Array:
    frames = np.lib.stride_tricks.sliding_window_view(wave, len(taper))[:: analysis.hop]
    return np.abs(np.fft.rfft(frames * taper, analysis.fft))


def _slaney_power(wave: Array, analysis: Analysis) -> Array:
    """Each triangle is straight in Hz, and has an area of 1."""
    spare = analysis.fft - analysis.window
    taper = np.pad(_hann(analysis.window), (spare // 2, spare - spare // 2))
    edges = _slaney_hertz(np.linspace(_slaney_mels(analysis.low), _slaney_mels(analysis.high), analysis.bands + 2))
    filters = _triangles(np.fft.rfftfreq(analysis.fft, 1 / analysis.rate), edges) * 2 / (edges[2:] - edges[:-2])
    return _magnitudes(wave, taper, analysis) ** 2 @ filters


def _triangles(places: Array, edges: Array) -> Array:
    """[place, band]"""
    return np.stack([np.interp(places, edges[band : band + 3], [0, 1, 0]) for band in range(len(edges) - 2)], axis=1)


def _decibels(power: Array) -> Array:
    levels = 10 * np.log10(np.maximum(power, _MIN_POWER))
    return np.maximum(levels, levels.max() - _RANGE_DB)


def _htk_mels(hertz: Array | float) -> Array:
    return 1127 * np.log1p(np.asarray(hertz) / 700)


def _slaney_mels(hertz: float) -> float:
    return hertz * _KNEE_MELS / _KNEE_HZ if hertz < _KNEE_HZ else _KNEE_MELS + _MELS_PER_LOG * np.log(hertz / _KNEE_HZ)


def _slaney_hertz(mels: Array) -> Array:
    above = _KNEE_HZ * np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, above)
