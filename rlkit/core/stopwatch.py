"""The time for which something is busy."""

import time


class Stopwatch:
    """It runs while any block is within it: at full speed with `capacity` of them or more, and slower with fewer."""

    def __init__(self, capacity: int = 1) -> None:
        self.capacity = capacity
        self._within, self._since, self._seconds = 0, 0.0, 0.0

    def __enter__(self) -> None:
        self.change(1)

    def __exit__(self, *_: object) -> None:
        self.change(-1)

    def change(self, count: int) -> None:
        """So many blocks enter it, or leave it if the count is negative."""
        now = time.perf_counter()
        self._seconds += (now - self._since) * min(self._within / self.capacity, 1)
        self._within, self._since = self._within + count, now

    def lap(self) -> float:
        """The seconds since the last lap."""
        self.change(0)
        seconds, self._seconds = self._seconds, 0.0
        return seconds
