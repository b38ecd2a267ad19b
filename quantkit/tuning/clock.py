"""The time limit, which is the only reason that anything reads the clock."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from quantkit.errors import QuantkitError

# The time that must be left: one more full evaluation, and part of another for the check and the verification.
_RESERVED_EVALUATIONS = 1.5


class Clock:
    """Without `seconds` there is no limit."""

    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise QuantkitError(f"--time-limit must be more than 0 seconds, not {seconds!r}.")
        self._end = math.inf if seconds is None else monotonic() + seconds
        self._longest = 0.0
        self.cut_short = False

    @contextmanager
    def timing_evaluation(self) -> Iterator[None]:
        """Records how long a full evaluation takes."""
        start = monotonic()
        yield
        self._longest = max(self._longest, monotonic() - start)

    def is_late(self) -> bool:
        """Whether the search must stop now, to end in time."""
        late = monotonic() + _RESERVED_EVALUATIONS * self._longest > self._end
        self.cut_short |= late
        return late
