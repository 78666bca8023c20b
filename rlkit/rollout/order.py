"""The order in which prompts are drawn. It depends on the seed and on finished steps, never on timing."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from rlkit.core.context import RngStream, seeded_rng
from rlkit.core.errors import ConfigError
from rlkit.data.templating.rendering import Prompt

Key = tuple[int, int]  # of a prompt: its source, and its index there
MAX_OVERLONG = 10_000  # prompts in a row
SOLVED_PERIOD = 5  # a solved prompt is drawn in one epoch of this many


class Prompts(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Prompt | None:
        """None if it is too long."""


class Position(NamedTuple):
    groups: int  # the number of prompts drawn before it, in the whole run
    offsets: tuple[int, ...]  # in each source, counted through its epochs
    repeated: int = 0  # how many of the returned prompts have been drawn again


@dataclass(frozen=True)
class Draw:
    number: int
    key: Key
    prompt: Prompt
    after: Position
    overlong: int = 0  # the prompts that were passed over on the way to this one
    solved: int = 0


class SolvedPrompts:
    """The prompts whose last group was all correct.

    Where the rollouts of several steps overlap, timing decides whether a recent group's result is known at a draw.
    So a draw does not see the results of the `lag` groups before it.
    """

    def __init__(self, sizes: list[int], lag: int = 0) -> None:
        self.lag = lag
        self._solved = [np.zeros(size, dtype=bool) for size in sizes]
        self._recent: dict[Key, deque[tuple[int, bool]]] = {}  # results that some draw may not see yet, by group

    def holds(self, key: Key, number: int) -> bool:
        """Whether the prompt counts as solved for the draw of this number."""
        seen = [solved for group, solved in self._recent.get(key, ()) if group < number - self.lag]
        return seen[-1] if seen else bool(self._solved[key[0]][key[1]])

    def record(self, results: list[tuple[Draw, bool]]) -> None:
        for draw, solved in results:
            self._recent.setdefault(draw.key, deque()).append((draw.number, solved))
        visible = results[-1][0].number - self.lag  # to every later draw
        for (source, index), recent in self._recent.items():
            while recent and recent[0][0] <= visible:
                self._solved[source][index] = recent.popleft()[1]
        self._recent = {key: recent for key, recent in self._recent.items() if recent}

    def state_dict(self) -> dict[str, Any]:
        return {"indices": [np.flatnonzero(solved) for solved in self._solved], "recent": self._recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for solved, indices in zip(self._solved, state["indices"], strict=True):
            solved[:] = False
            solved[indices] = True
        self._recent = state["recent"]


class DataOrder:
    """Each source is an endless run of epochs, shuffled anew. Sources take turns by their weights, or their sizes.

    A draw is provisional until it is committed. `rewind` takes the others back, and a checkpoint leaves them out.
    """

    def __init__(
        self, sources: list[Prompts], seed: int, weights: list[float] | None = None, solved: SolvedPrompts | None = None
    ) -> None:
        self.sources, self.seed, self.solved = sources, seed, solved
        self.weights = np.array(weights or [len(source) for source in sources], dtype=np.float64)
        self.committed = self._position = Position(0, (0,) * len(sources))
        self._returned: list[Key] = []  # drawn for rollouts that were then discarded, so they come first
        self._orders = [(-1, np.arange(0))] * len(sources)

    @property
    def epochs(self) -> float:
        """How many times the committed draws have gone through the data."""
        return sum(self.committed.offsets) / sum(map(len, self.sources))

    def draw(self) -> Draw:
        number, offsets, repeated = self._position
        if repeated < len(self._returned):
            source, index = self._returned[repeated]
            prompt = cast(Prompt, self.sources[source][index])
            draw = Draw(number, (source, index), prompt, Position(number + 1, offsets, repeated + 1))
        else:
            draw = self._next(int(np.argmin((np.array(offsets) + 0.5) / self.weights)))
        self._position = draw.after
        return draw

    def commit(self, results: list[tuple[Draw, bool]]) -> None:
        """The earliest provisional draws have been used. With each comes whether its group was all correct."""
        self.committed = results[-1][0].after
        if self.solved:
            self.solved.record(results)

    def rewind(self) -> None:
        self._position = self.committed

    def put_back(self, keys: list[Key]) -> None:
        """Have these committed prompts drawn again, before any other."""
        self._returned = keys + self._returned[self.committed.repeated :]
        self.committed = self._position = Position(self.committed.groups - len(keys), self.committed.offsets)

    def state_dict(self) -> dict[str, Any]:
        groups, offsets, repeated = self.committed
        state = {"groups": groups, "positions": list(offsets), "returned": self._returned[repeated:]}
        return state | {"solved": self.solved.state_dict()} if self.solved else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returned = state.get("returned", [])
        groups = state.get("groups", sum(state["positions"]) - len(self._returned))
        self.committed = self._position = Position(groups, tuple(state["positions"]))
        if self.solved and "solved" in state:
            self.solved.load_state_dict(state["solved"])

    def _next(self, source: int) -> Draw:
        number, offsets, overlong, solved = self._position.groups, list(self._position.offsets), 0, 0
        while overlong < MAX_OVERLONG:
            epoch, offset = divmod(offsets[source], len(self.sources[source]))
            index = int(self._shuffled(source, epoch)[offset])
            offsets[source] += 1
            # The index spreads the solved prompts evenly over the epochs.
            if self.solved and (epoch + index) % SOLVED_PERIOD and self.solved.holds((source, index), number):
                solved += 1
            elif (prompt := self.sources[source][index]) is None:
                overlong += 1
            else:
                after = Position(number + 1, tuple(offsets), self._position.repeated)
                return Draw(number, (source, index), prompt, after, overlong, solved)
        raise ConfigError(
            f"task.train: {MAX_OVERLONG:,} prompts in a row were overlong. Raise rollout.max_prompt_tokens."
        )

    def _shuffled(self, source: int, epoch: int) -> np.ndarray:
        if epoch != self._orders[source][0]:
            rng = seeded_rng(self.seed, RngStream.DATA, epoch * len(self.sources) + source)
            self._orders[source] = epoch, rng.permutation(len(self.sources[source]))
        return self._orders[source][1]
