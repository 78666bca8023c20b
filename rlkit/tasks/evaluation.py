"""Evaluation on held-out prompts."""

from dataclasses import dataclass, replace

from rlkit.core.context import Context, Stream, generator
from rlkit.core.trace import Exam
from rlkit.tasks.episodes.player import Player
from rlkit.tasks.rendering import Prompt


@dataclass(frozen=True)
class Evaluator:
    player: Player
    sets: dict[str, list[Prompt]]
    seed: int

    async def play(self, context: Context) -> list[Exam]:
        """Every evaluation draws the same seeds, apart from training's, so only the policy differs between two."""
        exams = []
        for name, prompts in self.sets.items():
            rng = generator(self.seed, Stream.EVALUATION, 0)
            apart = Context(context.step, replace(context.limits, group_size=self.player.group_size), rng)
            groups = await self.player.play(prompts, rng, apart)
            votes = {trace: self.player.scorer.answer(trace) for group in groups for trace in group}
            exams.append(Exam(name, groups, votes, apart.metrics))
        return exams
