"""Filling a step's batch with groups that the filters keep."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from rlkit.core.context import Context, RngStream, seeded_rng
from rlkit.core.trace import Group, Rollout
from rlkit.rollout.order import DataOrder

P = TypeVar("P")
UNSCORED = "having no score"


@dataclass(frozen=True)
class GroupStream(Generic[P]):
    order: DataOrder[P]
    play: Callable[[Sequence[P], np.random.Generator, Context], Awaitable[list[Group]]]
    shape_and_filter: Callable[[Group, Context], Awaitable[str | None]]  # that of `Algorithm`
    max_refills: int
    seed: int
    surplus: bool = True  # whether a refill may be larger than the gap, at the price of groups that are not used

    async def fill(self, rollout: Rollout, context: Context) -> None:
        """Sample until the batch is full or the refills are spent, whichever comes first. A refill is not a step."""
        wanted, skipped = context.limits.prompts_per_step, 0
        rng = seeded_rng(self.seed, RngStream.ROLLOUT, context.step)
        while True:
            size = _launch_size(rollout, wanted) if self.surplus else wanted - len(rollout.kept)
            before, prompts = self.order.skipped, self.order.take(size, rollout.prompts)
            skipped += self.order.skipped - before
            for group in await self.play(prompts, rng, context):
                rollout.sampled.append(group)
                scored = [trace for trace in group if trace.scored]
                dropped_by = await self.shape_and_filter(scored, context) if scored else UNSCORED
                if dropped_by:
                    rollout.dropped[dropped_by] += 1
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
