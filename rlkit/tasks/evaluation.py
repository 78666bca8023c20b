"""Evaluation on held-out prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlkit.core.context import Context, Stream, generator
from rlkit.core.trace import Group
from rlkit.tasks.chat import Prompt
from rlkit.tasks.episodes import Player


@dataclass(frozen=True)
class Evaluator:
    player: Player
    prompts: Sequence[Prompt]
    seed: int

    async def play(self, context: Context) -> list[Group]:
        """Every evaluation draws the same seeds, apart from training's, so only the policy differs between two."""
        rng = generator(self.seed, Stream.EVALUATION, 0)
        apart = Context(context.step, replace(context.limits, group_size=self.player.group_size), rng)
        return await self.player.play(self.prompts, rng, apart)
