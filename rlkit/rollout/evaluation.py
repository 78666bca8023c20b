"""Evaluation on held-out prompts."""

from dataclasses import dataclass, replace

from rlkit.core.context import Context, RngStream, seeded_rng
from rlkit.core.trace import EvalResult
from rlkit.data.templating.rendering import Prompt
from rlkit.rollout.runner import RolloutRunner


@dataclass(frozen=True)
class Evaluator:
    runner: RolloutRunner
    sets: dict[str, list[Prompt]]
    every: int  # steps; with 0, only before the first step and after the last
    seed: int

    def is_due(self, step: int, *, last: bool = False) -> bool:
        is_periodic = self.every > 0 and step % self.every == 0
        return bool(self.sets) and (step == 0 or last or is_periodic)

    async def run(self, context: Context) -> list[EvalResult]:
        """Every evaluation draws the same seeds, separate from training's, so only the policy differs between two."""
        results = []
        for name, prompts in self.sets.items():
            rng = seeded_rng(self.seed, RngStream.EVALUATION, 0)
            own = Context(context.step, replace(context.limits, group_size=self.runner.group_size), rng)
            groups = await self.runner.play(prompts, rng, own)
            votes = {trace: self.runner.scorer.answer(trace) for group in groups for trace in group}
            results.append(EvalResult(name, groups, votes, own.metrics))
        return results
