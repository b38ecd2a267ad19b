"""Turns a recording into the spectral features that an input takes, in that input's layout."""

from dataclasses import dataclass

import numpy as np

from quantkit.data.feature_settings import LIBROSA, MFCC, TENSORFLOW, WHISPER, FeatureSettings
from quantkit.errors import QuantkitError
from quantkit.kernels import Array
from quantkit.kernels.spectra import Analysis, cepstra, librosa_log_mel, tensorflow_log_mel, whisper_log_mel
from quantkit.runtime.program import Port

WHISPER_RATE = 16_000
_WHISPER_FRAMES = 3000
_WHISPER_BANDS = (80, 128)
_LOG_MELS = {WHISPER: whisper_log_mel, LIBROSA: librosa_log_mel, TENSORFLOW: tensorflow_log_mel}


@dataclass(frozen=True)
class Features:
    library: str
    analysis: Analysis
    coefficients: int | None
    """None for log-mels."""
    frames: int | None
    """None where the model takes any number."""
    frames_first: bool
    is_flat: bool
    """Whether the input takes all frames along one axis."""

    def samples_for(self, frames: int) -> tuple[int, int]:
        """The fewest and the most samples that give so many frames."""
        hop = self.analysis.hop
        first = {WHISPER: hop, LIBROSA: self.analysis.fft % 2, TENSORFLOW: self.analysis.window}[self.library]
        fewest = first + (frames - 1) * hop
        return fewest, fewest if self.library == WHISPER else fewest + hop - 1

    def of(self, wave: Array) -> Array:
        """As [call, ...]. Silence fills the last call."""
        hop = self.analysis.hop
        frames = max((len(wave) - self.samples_for(1)[1] + hop - 1) // hop + 1, 1)
        each = self.frames or frames
        calls = -(-frames // each)
        silence = max(self.samples_for(calls * each)[0] - len(wave), 0)
        values = _LOG_MELS[self.library](np.pad(wave, (0, silence)), self.analysis)
        if self.coefficients:
            values = cepstra(values, self.coefficients, is_orthonormal=self.library == LIBROSA)
        values = values.astype(np.float32).reshape(calls, each, -1)
        ordered = values if self.frames_first else values.swapaxes(1, 2)
        return ordered.reshape(calls, -1) if self.is_flat else ordered


def _sizes(port: Port) -> list[int | None]:
    """Without the batch and the channel."""
    sizes = port.intended_shape
    return [size for size in (sizes[1:] if len(sizes) > 2 and port.shape[0] == 1 else sizes) if size != 1]


def takes_whisper_features(port: Port) -> bool:
    return any(_sizes(port) in ([bands, _WHISPER_FRAMES], [_WHISPER_FRAMES, bands]) for bands in _WHISPER_BANDS)


def features_for(port: Port, settings: FeatureSettings, rate: int) -> Features:
    sizes = _sizes(port)
    library = WHISPER if settings.kind == WHISPER else settings.library
    analysis = _whisper_analysis(sizes) if library == WHISPER else _analysis(settings, rate)
    coefficients = settings.numbers["coefficients"] if settings.kind == MFCC else None
    width = coefficients or analysis.bands
    # Where the shape leaves the order open, it is the library's own.
    frames_first = library == TENSORFLOW
    match sizes:
        case [int(values)] if values % width == 0:
            frames: int | None = values // width
        case [first, second] if width in sizes:
            frames_first = frames_first if first == second else second == width
            frames = first if frames_first else second
        case _:
            raise QuantkitError(
                f"The input {port.name} takes {list(port.shape_signature)}, which does not hold frames of {width} "
                "values. Check --features."
            )
    return Features(library, analysis, coefficients, frames, frames_first, is_flat=len(sizes) == 1)


def _whisper_analysis(sizes: list[int | None]) -> Analysis:
    bands = next((size for size in sizes if size and size in _WHISPER_BANDS), _WHISPER_BANDS[0])
    return Analysis(rate=WHISPER_RATE, window=400, hop=160, fft=400, bands=bands, low=0, high=WHISPER_RATE / 2)


def _analysis(settings: FeatureSettings, rate: int) -> Analysis:
    numbers = settings.numbers
    window, bands = numbers["window"], numbers["bands"]
    fft = numbers.get("fft", 1 << (window - 1).bit_length() if settings.library == TENSORFLOW else window)
    low, high = numbers.get("low", 0), numbers.get("high", rate / 2)
    if fft < window or numbers.get("coefficients", 0) > bands or not low < high <= rate / 2:
        raise QuantkitError(
            "--features needs an fft no shorter than the window, no more coefficients than bands, and a low below a "
            f"high of at most half the sample rate, which is {rate} Hz."
        )
    return Analysis(rate=rate, window=window, hop=numbers["hop"], fft=fft, bands=bands, low=low, high=high)
