"""Ends the worker when one call into the runtime takes too long, even if that call holds the GIL."""

from __future__ import annotations

import faulthandler
import time

# Arming the timer starts a thread, which costs more than a small model's call. So it is set this much too long, and
# armed again only when that slack is used up.
_SLACK = 0.05


class Deadline:
    """A timer that exits the process unless it is renewed or cancelled in time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._renewed = float("-inf")

    def renew(self) -> None:
        """Allow the full time from now on. Call it before each call into the runtime."""
        if time.monotonic() - self._renewed > self._seconds * _SLACK:
            faulthandler.dump_traceback_later(self._seconds * (1 + _SLACK), exit=True)
            self._renewed = time.monotonic()

    def cancel(self) -> None:
        faulthandler.cancel_dump_traceback_later()
