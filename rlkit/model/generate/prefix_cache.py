"""The keys and values of episodes that are between two turns."""

from bisect import bisect_left, insort

import numpy as np
from torch import Tensor

from rlkit.core.trace import Tokens
from rlkit.model.packing import common_length

KeysAndValues = dict[int, list[Tensor]]  # by layer, each [heads, tokens, size]


class PrefixCache:
    """They are found by their tokens. The oldest go first, and all go when the session changes."""

    def __init__(self) -> None:
        self.session = 0
        self._kept: dict[bytes, KeysAndValues] = {}  # oldest first
        self._sorted: list[bytes] = []

    def clear(self) -> None:
        self._kept, self._sorted = {}, []

    def enter(self, session: int) -> None:
        if session != self.session:
            self.session = session
            self.clear()

    def longest(self, prompt: Tokens) -> tuple[int, KeysAndValues]:
        """How many of the prompt's tokens are known, and a history that begins with those."""
        place, best = bisect_left(self._sorted, prompt.tobytes()), (0, b"")
        for key in self._sorted[max(place - 1, 0) : place + 1]:
            best = max(best, (common_length(np.frombuffer(key, prompt.dtype), prompt), key))
        return best[0], self._kept.get(best[1], {})

    def keep(self, tokens: Tokens, found: KeysAndValues, capacity: int) -> None:
        """It takes the place of any history that it extends."""
        key = tokens.tobytes()
        place = bisect_left(self._sorted, key)
        for near in self._sorted[max(place - 1, 0) : place + 1]:
            if key.startswith(near):
                self._drop(near)
        self._kept[key] = found
        insort(self._sorted, key)
        while len(self._kept) > capacity:
            self._drop(next(iter(self._kept)))

    def _drop(self, key: bytes) -> None:
        del self._kept[key], self._sorted[bisect_left(self._sorted, key)]
