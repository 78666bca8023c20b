"""Evaluation on held-out rows: the rewards of sampled replies, and the training loss on the data's own."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from rlkit.core.context import Context, RngStream, seeded_rng
from rlkit.core.trace import EvalResult, Evaluation, Group, HeldOutLoss
from rlkit.data.templating.rendering import Prompt
from rlkit.rollout.runner import RolloutRunner


@dataclass(frozen=True)
class Evaluator:
    runner: RolloutRunner
    prompts: dict[str, list[Prompt]]  # of the sets that have a reward
    replies: dict[str, list[Group]]  # of the sets that have replies of their own
    loss: Callable[[list[Group], Context], Awaitable[dict[str, float]]]
    every: int  # steps; with 0, only before the first step and after the last
    seed: int

    def is_due(self, step: int, *, last: bool = False) -> bool:
        is_periodic = self.every > 0 and step % self.every == 0
        return bool(self.prompts or self.replies) and (step == 0 or last or is_periodic)

    async def run(self, context: Context) -> Evaluation:
        losses = await self._losses(replace(context, logged={}))
        return Evaluation([await self._sampled(name, context) for name in self.prompts], losses)

    async def _sampled(self, name: str, context: Context) -> EvalResult:
        """Every evaluation draws the same seeds, separate from training's, so only the policy differs between two."""
        rng = seeded_rng(self.seed, RngStream.EVALUATION, 0)
        own = Context(context.step, replace(context.limits, group_size=self.runner.group_size), rng)
        groups = await self.runner.play(self.prompts[name], rng, own)
        return EvalResult(name, groups, self.runner.answers(groups), own.metrics)

    async def _losses(self, context: Context) -> list[HeldOutLoss]:
        """Of all sets together, then of each. The reference model's log-probs are kept from one call to the next."""
        if not (every := [group for groups in self.replies.values() for group in groups]):
            return []
        for branch in (branch for group in every for trace in group for branch in trace.branches):
            branch.measured.pop("logprobs", None)
        parts: list[tuple[str | None, list[Group]]] = [(None, every), *self.replies.items()]
        return [HeldOutLoss(name, groups, await self.loss(groups, context)) for name, groups in parts]
