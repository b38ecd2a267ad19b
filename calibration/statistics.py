"""What calibration saw of each tensor, and the file that stores it."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from quantkit import archives
from quantkit.errors import QuantkitError
from quantkit.files import PathLike, replacing
from quantkit.graph.model import Model
from quantkit.kernels import Array
from quantkit.kernels.affine import Range
from quantkit.kernels.histogram import Histogram

FORMAT = "quantkit-statistics"
FORMAT_VERSION = 1
_MEMBER = "statistics.json"
# The document is parsed in memory, and a small archive can claim to hold any amount.
MAX_UNPACKED_BYTES = 512 << 20
# Sums over all 65,536 bins must fit 64 bits.
_MAX_COUNTS = 2**46
_DAMAGE = (*archives.DAMAGE, KeyError, TypeError)


@dataclass(frozen=True)
class Channels:
    """Each field has a value for each channel of a tensor's last axis."""

    low: Array
    high: Array
    mean: Array
    variance: Array

    @property
    def range(self) -> Range:
        # Adding zero turns -0.0 into 0.0, which would otherwise depend on the order of the samples.
        return Range(float(np.fmin.reduce(self.low)) + 0.0, float(np.fmax.reduce(self.high)) + 0.0)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high, self.mean, self.variance]).all())

    def mapped(self, offsets: Array | float, factors: Array | float = 1.0) -> "Channels":
        """Those of (values - offsets) * factors. The factors must be positive."""
        low, high, mean = ((values - offsets) * factors for values in (self.low, self.high, self.mean))
        return Channels(low, high, mean, self.variance * np.square(factors))


@dataclass(frozen=True)
class Observed:
    """What calibration saw of one tensor."""

    range: Range
    """The exact minimum and maximum."""
    histogram: Histogram = field(default_factory=Histogram)
    """Of values at fixed positions; empty if only the extremes were taken."""
    channels: Channels | None = None
    """Of the samples that are not held out. A statistics file does not have them."""
    held_channels: Channels | None = None
    """Of those that are."""
    calls: int = 0
    """How many calls of the model those two cover."""

    def merge(self, other: "Observed") -> "Observed":
        histogram = self.histogram.merge(other.histogram) if other.histogram.bins.size else self.histogram
        return replace(self, range=self.range.union(other.range), histogram=histogram)


def merge_into(total: dict[str, Observed], key: str, observed: Observed) -> None:
    total[key] = total[key].merge(observed) if key in total else observed


@dataclass(frozen=True)
class Statistics:
    """Calibration statistics of one model. Save them, load them, and merge those of separate runs."""

    model_sha256: str
    """Of the float file, so that they are not used for another."""
    samples: int
    """How many they were taken on."""
    _tensors: Mapping[str, Observed] = field(repr=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What was taken from the model's metadata or from a data.yaml, as sentences. They are not saved."""

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The minimum and maximum of each tensor, by "subgraph:tensor" index in the source file."""
        return {key: (seen.range.low, seen.range.high) for key, seen in self._tensors.items()}

    def merge(self, other: "Statistics") -> "Statistics":
        """The statistics of both runs' samples together."""
        if other.model_sha256 != self.model_sha256:
            raise QuantkitError("These statistics were taken from different models, so they cannot be merged.")
        tensors = dict(self._tensors)
        for key, observed in other._tensors.items():
            merge_into(tensors, key, observed)
        return Statistics(self.model_sha256, self.samples + other.samples, tensors)

    def save(self, path: PathLike) -> None:
        """Write them as a zip file that holds one JSON document."""
        tensors = {
            # As text, since JSON has no infinity.
            key: {
                "min": repr(seen.range.low),
                "max": repr(seen.range.high),
                "bins": seen.histogram.bins.tolist(),
                "counts": seen.histogram.counts.tolist(),
            }
            for key, seen in sorted(self._tensors.items())
        }
        content = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "model_sha256": self.model_sha256,
            "samples": self.samples,
            "tensors": tensors,
        }
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_MEMBER), json.dumps(content), zipfile.ZIP_DEFLATED)

    @classmethod
    def load(cls, path: PathLike) -> "Statistics":
        """Read a file of this version of the format or an earlier one."""
        try:
            with zipfile.ZipFile(path) as archive:
                member = archive.getinfo(_MEMBER)
                if member.file_size > MAX_UNPACKED_BYTES:
                    limit = f"{MAX_UNPACKED_BYTES >> 20} MiB"
                    raise QuantkitError(f"{path} unpacks to over {limit}, which is the limit. Use --data instead.")
                content = json.loads(archives.read_member(archive, member))
            if content["format"] != FORMAT:
                raise ValueError("another format")
            if content["version"] > FORMAT_VERSION:
                raise QuantkitError(f"{path} was written by a newer quantkit. Upgrade, or calibrate again.")
            tensors = {key: _parse(item) for key, item in dict(content["tensors"]).items()}
            return cls(str(content["model_sha256"]), int(content["samples"]), tensors)
        except OSError as error:
            raise QuantkitError(
                f"Cannot read the statistics {path}: {error.strerror or error}. Check the path."
            ) from error
        except _DAMAGE as error:
            message = f"{path} is not a statistics file, or is damaged. Make one with `quantkit calibrate`."
            raise QuantkitError(message) from error


def _parse(item: Mapping[str, str]) -> Observed:
    """Raises ValueError if the entry could not have come from calibration."""
    extremes = Range(float(item["min"]), float(item["max"]))
    bins = np.array(item["bins"], np.uint16)
    counts = np.array(item["counts"], np.int64)
    ordered = extremes.low <= extremes.high and bins.ndim == 1 and (bins[1:] > bins[:-1]).all()
    if not ordered or bins.shape != counts.shape or ((counts < 1) | (counts > _MAX_COUNTS)).any():
        raise ValueError("inconsistent statistics")
    return Observed(extremes, Histogram(bins, counts))


def observations_for(statistics: Statistics, model_sha256: str, simplified: Model) -> dict[str, Observed]:
    """The statistics by tensor key, if they were taken from this model.

    A tensor of the simplified model that has none takes those of the tensor that it was permuted or cut from.
    """
    if statistics.model_sha256 != model_sha256:
        raise QuantkitError("The statistics were taken from another model. Run `quantkit calibrate` on this one.")
    saved = statistics._tensors
    tensors = (tensor for subgraph in simplified.subgraphs for tensor in subgraph.tensors())
    inherited = {tensor.key: saved[key] for tensor in tensors for key in reversed(tensor.part_of) if key in saved}
    return inherited | dict(saved)
