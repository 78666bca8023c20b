"""Filling a step's batch with groups that the filters keep."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from rlkit.core.context import Context, Stream, generator
from rlkit.core.trace import Group
from rlkit.rollout.order import DataOrder, Key

P = TypeVar("P")
UNSCORED = "having no score"


@dataclass
class Rollout:
    sampled: list[Group] = field(default_factory=list)  # all of them, in launch order
    kept: list[Group] = field(default_factory=list)  # the step's batch, less unscored and filtered traces, with replay
    dropped: Counter[str] = field(default_factory=Counter)  # groups, by the filter that took them
    refills: int = 0
    prompts: list[Key] = field(default_factory=list)  # all that it has taken, played or not


@dataclass(frozen=True)
class GroupStream(Generic[P]):
    order: DataOrder[P]
    play: Callable[[Sequence[P], np.random.Generator, Context], Awaitable[list[Group]]]
    judge: Callable[[Group, Context], Awaitable[str | None]]
    top_up: Callable[[list[Group], Context], Awaitable[list[Group]]]
    max_refills: int
    seed: int
    surplus: bool = True  # whether a refill may be larger than the gap, at the price of groups that are not used

    async def collect(self, context: Context) -> Rollout:
        rollout = Rollout()
        await self.fill(rollout, context)
        rollout.kept = await self.top_up(rollout.kept, context)
        return rollout

    async def fill(self, rollout: Rollout, context: Context) -> None:
        """Sample until the batch is full or the refills are spent, whichever comes first. A refill is not a step."""
        wanted, skipped = context.limits.prompts_per_step, 0
        rng = generator(self.seed, Stream.ROLLOUT, context.step)
        while True:
            size = _launch_size(rollout, wanted) if self.surplus else wanted - len(rollout.kept)
            before, prompts = self.order.skipped, self.order.take(size, rollout.prompts)
            skipped += self.order.skipped - before
            for group in await self.play(prompts, rng, context):
                rollout.sampled.append(group)
                scored = [trace for trace in group if trace.scored]
                if reason := await self.judge(scored, context) if scored else UNSCORED:
                    rollout.dropped[reason] += 1
                elif len(rollout.kept) < wanted:
                    rollout.kept.append(scored)
            if len(rollout.kept) == wanted or rollout.refills == self.max_refills:
                context.log("rollout/overlong_prompts", skipped)
                return
            rollout.refills += 1


def _launch_size(rollout: Rollout, wanted: int) -> int:
    """As many groups as should fill the batch at this step's keep rate so far, and at most a whole batch."""
    if not rollout.kept:
        return wanted
    return min(wanted, math.ceil((wanted - len(rollout.kept)) * len(rollout.sampled) / len(rollout.kept)))
