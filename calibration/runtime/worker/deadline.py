"""Ends the worker when one call into the runtime takes too long, even if that call holds the GIL."""

from __future__ import annotations

import faulthandler
import time


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._renewed = float("-inf")

    def renew(self) -> None:
        # Arming starts a thread, which costs more than a small model's call.
        if time.monotonic() - self._renewed > self._seconds / 20:
            faulthandler.dump_traceback_later(self._seconds * 1.05, exit=True)
            self._renewed = time.monotonic()

    def cancel(self) -> None:
        faulthandler.cancel_dump_traceback_later()
