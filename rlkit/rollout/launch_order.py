"""Groups in launch order: where a step's batch ends among them, and how many more to launch."""

import asyncio
import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field

from rlkit.core.trace import Group
from rlkit.rollout.order import Draw
from rlkit.rollout.runner import Play

SURENESS = 1.3  # standard deviations: the groups that are launched ahead then fill the batch 9 times in 10
MEMORY = 0.5  # the weight that the keep rate's earlier counts have after each step


@dataclass(eq=False)
class Launch:
    """One group, from its launch to the end of its step's rollout."""

    draw: Draw
    play: Play
    at: int  # the step that was under way
    until: int  # the last step that may train on it
    kept: Group = field(default_factory=list)  # its traces, less the unscored and the filtered ones
    dropped_by: str | None = None
    judged: bool = False  # whether it is known to be kept or dropped
    # A component with state waits for these, so that it sees the step's groups in launch order and sees no others.
    may_score: asyncio.Event = field(default_factory=asyncio.Event)
    may_filter: asyncio.Event = field(default_factory=asyncio.Event)


class LaunchOrder:
    """The groups that no step has taken yet. A step takes them up to its `wanted`-th kept one, or `budget` of them."""

    def __init__(self, wanted: int, budget: int) -> None:
        self.wanted, self.budget = wanted, budget
        self.launches: list[Launch] = []
        # The groups that earlier steps kept and sampled, the recent ones counting most. It begins as if some had been
        # kept, or a run's first few drops would launch a whole budget.
        self.history = (wanted / 4, wanted / 4)
        self._dropped: list[int] = []  # their places, sorted
        self._kept = self._judged = self._played = 0  # the last two count an unbroken run from the front

    @property
    def all_judged(self) -> bool:
        return self._kept + len(self._dropped) == len(self.launches)

    def note_verdict(self, launch: Launch) -> None:
        launch.judged = True
        if launch.dropped_by:
            insort(self._dropped, launch.draw.number - self.launches[0].draw.number)
        else:
            self._kept += 1

    def end(self, start: int = 0) -> int:
        """Where a step that starts here ends if no more groups are dropped. A drop can only move that later."""
        before = bisect_left(self._dropped, start)

        def surviving(count: int) -> int:
            return count - (bisect_left(self._dropped, start + count) - before)

        return start + bisect_left(range(self.budget), self.wanted, key=surviving)

    def advance(self) -> bool:
        """Give the groups whose turn has come their turn, and say whether the first step's groups are all judged."""
        end = min(self.end(), len(self.launches))
        while self._played < end and self.launches[self._played].play.traces:
            self.launches[self._played].may_score.set()
            self._played += 1
        while self._judged < end and self.launches[self._judged].judged:
            self._judged += 1
        if self._judged < end:
            self.launches[self._judged].may_filter.set()
        return self._judged == self.end()

    def surely_kept(self) -> list[Group]:
        """The groups that are already known to be in the first step's batch."""
        return [launch.kept for launch in self.launches[: self.end()] if launch.judged and not launch.dropped_by]

    def likely_end(self, *, live: bool) -> int:
        """How many groups probably fill the first step's batch. Unless `live`, only earlier steps' verdicts count."""
        kept, judged = (self._kept, self._kept + len(self._dropped)) if live else (0, 0)
        rate = (self.history[0] + kept + 1) / (self.history[1] + judged + 1)
        if (missing := self.wanted - kept) <= 0:
            return 0
        # The n for which n * rate - SURENESS * sqrt(n * rate * (1 - rate)) is what is missing.
        margin = SURENESS * math.sqrt(1 - rate) / 2
        more = (margin + math.sqrt(margin**2 + missing)) ** 2 / rate
        return min(judged + round(more), self.budget)

    def take(self) -> list[Launch]:
        """Remove the first step's groups, which must all be judged."""
        end = self.end()
        taken, self.launches = self.launches[:end], self.launches[end:]
        kept = sum(not launch.dropped_by for launch in taken)
        self.history = (MEMORY * self.history[0] + kept, MEMORY * self.history[1] + end)
        self._dropped = [place - end for place in self._dropped if place >= end]
        self._kept, self._judged, self._played = self._kept - kept, 0, 0
        return taken

    def clear(self) -> list[Launch]:
        rest, self.launches, self._dropped = self.launches, [], []
        self._kept = self._judged = self._played = 0
        return rest
