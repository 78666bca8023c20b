"""The order in which training meets its data."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from rlkit.core.context import Stream, generator

T = TypeVar("T")


class DataOrder(Generic[T]):
    """An endless run of epochs, each shuffled anew. The seed and `position` are all of its state."""

    def __init__(self, items: Sequence[T], seed: int) -> None:
        self.items, self.seed = items, seed
        self.position = 0
        self._epoch, self._order = -1, np.arange(0)

    def take(self, count: int) -> list[T]:
        taken = []
        for position in range(self.position, self.position + count):
            epoch, offset = divmod(position, len(self.items))
            if epoch != self._epoch:
                self._epoch, self._order = epoch, generator(self.seed, Stream.DATA, epoch).permutation(len(self.items))
            taken.append(self.items[self._order[offset]])
        self.position += count
        return taken
