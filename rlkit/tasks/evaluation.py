"""Evaluation on held-out prompts."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from rlkit.core.context import Context, Stream, generator
from rlkit.core.trace import Exam
from rlkit.tasks.chat import Prompt
from rlkit.tasks.episodes import Player


@dataclass(frozen=True)
class Evaluator:
    player: Player
    sets: dict[str, list[Prompt]]
    seed: int

    async def play(self, context: Context) -> list[Exam]:
        """Every evaluation draws the same seeds, apart from training's, so only the policy differs between two."""
        exams = []
        with _global_randomness_kept():
            for name, prompts in self.sets.items():
                rng = generator(self.seed, Stream.EVALUATION, 0)
                apart = Context(context.step, replace(context.limits, group_size=self.player.group_size), rng)
                groups = await self.player.play(prompts, rng, apart)
                votes = {trace: self.player.scorer.answer(trace) for group in groups for trace in group}
                exams.append(Exam(name, groups, votes, apart.metrics))
        return exams


@contextmanager
def _global_randomness_kept() -> Iterator[None]:
    """A reward may draw from the global generators, and training must not see that evaluation did."""
    import torch

    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
