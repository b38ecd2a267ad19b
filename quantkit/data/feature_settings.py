"""What `--features` says: a kind of audio features, and its settings."""

from collections.abc import Mapping
from typing import NamedTuple

from quantkit.errors import QuantkitError, listed

WHISPER, LOG_MEL, MFCC, STANDARDIZED = "whisper", "log-mel", "mfcc", "standardized"
LIBROSA, TENSORFLOW = "librosa", "tensorflow"
# No default could be trusted for these: a model gives nonsense on features that it was not trained on.
_REQUIRED = {
    WHISPER: (),
    STANDARDIZED: (),
    LOG_MEL: ("window", "hop", "bands"),
    MFCC: ("window", "hop", "bands", "coefficients"),
}
_OPTIONAL = ("fft", "low", "high", "like")
_EXAMPLE = "log-mel:window=400,hop=160,bands=40"
# Far beyond any real window or frequency. It keeps a slip from filling the memory.
_MAX_SETTING = 1 << 19
_MAX_BANDS = 1024


class FeatureSettings(NamedTuple):
    kind: str
    numbers: Mapping[str, int]
    library: str = LIBROSA

    @classmethod
    def parse(cls, text: str) -> "FeatureSettings":
        """From KIND, or KIND:NAME=VALUE,NAME=VALUE."""
        kind, _, rest = str(text).lower().replace(" ", "").partition(":")
        if kind not in _REQUIRED:
            raise QuantkitError(f"--features must start with one of {listed(_REQUIRED)}, not {text!r}.")
        given = dict(item.partition("=")[::2] for item in rest.split(",") if item)
        known = (*_REQUIRED[kind], *_OPTIONAL) if _REQUIRED[kind] else ()
        if unknown := [name for name in given if name not in known]:
            raise QuantkitError(f"{kind} has no setting {unknown[0]}. It takes {listed(known, len(known)) or 'none'}.")
        if missing := [name for name in _REQUIRED[kind] if name not in given]:
            raise QuantkitError(f"{kind} needs the {listed(missing)} that the model was made for, as in {_EXAMPLE}.")
        library = given.pop("like", LIBROSA)
        if library not in (LIBROSA, TENSORFLOW):
            raise QuantkitError(f"The setting like must be {LIBROSA} or {TENSORFLOW}, not {library!r}.")
        return cls(kind, {name: _number(name, value) for name, value in given.items()}, library)


def _number(name: str, text: str) -> int:
    least, most = int(name != "low"), _MAX_BANDS if name in ("bands", "coefficients") else _MAX_SETTING
    if not (text.isdecimal() and least <= float(text) <= most):
        raise QuantkitError(
            f"The setting {name} must be a whole number from {least} to {most}, not {text!r}. Lengths are in samples, "
            "and frequencies in Hz."
        )
    return int(text)
