"""Playing prompts: sample a group for each, and score it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlkit.core.context import Context
from rlkit.core.protocols import Cluster, Request, Sampling
from rlkit.core.trace import Group, NamedModel
from rlkit.tasks.chat import Chat, Prompt
from rlkit.tasks.rewards.scoring import Scorer


@dataclass(frozen=True)
class Player:
    cluster: Cluster
    chat: Chat
    scorer: Scorer
    sampling: Sampling
    group_size: int
    models: Mapping[str, NamedModel]

    async def play(self, prompts: Sequence[Prompt], rng: np.random.Generator, context: Context) -> list[Group]:
        """Every sample has a seed of its own, so it does not depend on its batch or on the engine that serves it."""
        seeds = rng.integers(2**63 - 1, size=(len(prompts), self.group_size)).tolist()
        requests = [Request(prompt.tokens, own) for prompt, own in zip(prompts, seeds, strict=True)]
        completions = await self.cluster.generate(requests, self.sampling)
        groups = [[self.chat.trace(p, c) for c in own] for p, own in zip(prompts, completions, strict=True)]
        for trace in (trace for group in groups for trace in group):
            trace.models = self.models
        await self.scorer.score(groups, context)
        return groups
