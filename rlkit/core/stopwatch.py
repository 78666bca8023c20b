"""The time for which anything at all is going on."""

import time


class Stopwatch:
    """It runs while at least one block is within it."""

    def __init__(self) -> None:
        self._within, self._since, self._seconds = 0, 0.0, 0.0

    def __enter__(self) -> None:
        self._advance(1)

    def __exit__(self, *_: object) -> None:
        self._advance(-1)

    def lap(self) -> float:
        """The seconds since the last lap."""
        self._advance(0)
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _advance(self, change: int) -> None:
        now = time.perf_counter()
        self._seconds += (now - self._since) * (self._within > 0)
        self._within, self._since = self._within + change, now
