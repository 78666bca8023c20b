"""Filling a step's batch: the order in which prompts are taken, and refills for the groups that filters drop."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rlkit.core.context import Context, RngStream, seeded_rng
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Group, Rollout
from rlkit.data.templating.prompts import Prompts
from rlkit.data.templating.rendering import Prompt

Key = tuple[int, int]  # of a prompt: its source, and its index there
MAX_SKIPS = 10_000  # overlong prompts in a row
UNSCORED = "having no score"


class DataOrder:
    """Each source is an endless run of epochs, shuffled anew. The seed, `positions` and `returned` are the state.

    Sources take turns in proportion to their weights, or to their sizes if they have none.
    """

    def __init__(self, sources: list[Prompts], seed: int, weights: list[float] | None = None) -> None:
        self.sources, self.seed = sources, seed
        self.weights = np.array(weights or [len(source) for source in sources], dtype=np.float64)
        self.positions = np.zeros(len(sources), dtype=np.int64)
        self.skipped = 0
        self.returned: list[Key] = []  # taken but never sampled, so they come first
        self._orders = [(-1, np.arange(0))] * len(sources)

    def take(self, count: int, keys: list[Key] | None = None) -> list[Prompt]:
        """The next prompts. Their keys are appended to `keys`."""
        again, self.returned = self.returned[:count], self.returned[count:]
        taken = [(key, cast(Prompt, self.sources[key[0]][key[1]])) for key in again]
        taken += [self._next(int(np.argmin((self.positions + 0.5) / self.weights))) for _ in range(count - len(again))]
        if keys is not None:
            keys += [key for key, _ in taken]
        return [prompt for _, prompt in taken]

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self.positions.tolist(), "returned": self.returned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.positions[:], self.returned = state["positions"], state.get("returned", [])

    def _next(self, source: int) -> tuple[Key, Prompt]:
        prompts = self.sources[source]
        for _ in range(MAX_SKIPS):
            epoch, offset = divmod(int(self.positions[source]), len(prompts))
            if epoch != self._orders[source][0]:
                rng = seeded_rng(self.seed, RngStream.DATA, epoch * len(self.sources) + source)
                self._orders[source] = epoch, rng.permutation(len(prompts))
            self.positions[source] += 1
            if (prompt := prompts[index := int(self._orders[source][1][offset])]) is not None:
                return (source, index), prompt
            self.skipped += 1
        raise ConfigError(f"task.train: {MAX_SKIPS:,} prompts in a row were overlong. Raise rollout.max_prompt_tokens.")


@dataclass(frozen=True)
class GroupStream:
    order: DataOrder
    play: Callable[[Sequence[Prompt], np.random.Generator, Context], Awaitable[list[Group]]]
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
