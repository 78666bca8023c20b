"""The order in which training meets its data."""

from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np

from rlkit.core.context import RngStream, seeded_rng
from rlkit.core.errors import ConfigError

T_co = TypeVar("T_co", covariant=True)
Key = tuple[int, int]  # of an item: its source, and its index there
MAX_SKIPS = 10_000  # in a row


class Items(Protocol[T_co]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> T_co | None:
        """None for one that is to be skipped."""


class DataOrder(Generic[T_co]):
    """Each source is an endless run of epochs, shuffled anew. The seed, `positions` and `returned` are the state.

    Sources take turns in proportion to their weights, or to their sizes if they have none.
    """

    def __init__(self, sources: list[Items[T_co]], seed: int, weights: list[float] | None = None) -> None:
        self.sources, self.seed = sources, seed
        self.weights = np.array(weights or [len(source) for source in sources], dtype=np.float64)
        self.positions = np.zeros(len(sources), dtype=np.int64)
        self.skipped = 0
        self.returned: list[Key] = []  # taken and never played, so they come first
        self._orders = [(-1, np.arange(0))] * len(sources)

    def take(self, count: int, keys: list[Key] | None = None) -> list[T_co]:
        """Their keys are added to `keys`."""
        again, self.returned = self.returned[:count], self.returned[count:]
        taken = [(key, cast(T_co, self.sources[key[0]][key[1]])) for key in again]
        taken += [self._next(int(np.argmin((self.positions + 0.5) / self.weights))) for _ in range(count - len(again))]
        if keys is not None:
            keys += [key for key, _ in taken]
        return [item for _, item in taken]

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self.positions.tolist(), "returned": self.returned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.positions[:], self.returned = state["positions"], state.get("returned", [])

    def _next(self, source: int) -> tuple[Key, T_co]:
        items = self.sources[source]
        for _ in range(MAX_SKIPS):
            epoch, offset = divmod(int(self.positions[source]), len(items))
            if epoch != self._orders[source][0]:
                rng = seeded_rng(self.seed, RngStream.DATA, epoch * len(self.sources) + source)
                self._orders[source] = epoch, rng.permutation(len(items))
            self.positions[source] += 1
            if (item := items[index := int(self._orders[source][1][offset])]) is not None:
                return (source, index), item
            self.skipped += 1
        raise ConfigError(f"task.train: {MAX_SKIPS:,} prompts in a row were overlong. Raise rollout.max_prompt_tokens.")
