"""The time limit, which is the only reason that anything reads the clock."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from quantkit.errors import QuantkitError


class Clock:
    """With no seconds given, it is never late."""

    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise QuantkitError(f"--time-limit must be more than 0 seconds, not {seconds!r}.")
        self._end = math.inf if seconds is None else monotonic() + seconds
        self._finishing = 0.0
        self.cut_short = False

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Learns how long it takes to finish a model."""
        start = monotonic()
        yield
        self._finishing = max(self._finishing, monotonic() - start)

    def too_late_for(self, finishes: float) -> bool:
        """Whether finishing so many more models would pass the limit."""
        late = monotonic() + finishes * self._finishing > self._end
        self.cut_short |= late
        return late
