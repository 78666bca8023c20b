"""Scoring traces: each reward by name, and their weighted sum."""

import asyncio
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.core import registry
from rlkit.core.context import Context, Limits
from rlkit.core.errors import ConfigError
from rlkit.core.registry import Component
from rlkit.core.schedule import Schedule
from rlkit.core.settings import TaskSettings
from rlkit.core.trace import Trace


@dataclass(frozen=True)
class Scorer:
    rewards: list[Component]
    weights: dict[str, Schedule]
    correct: str

    @classmethod
    def build(cls, task: TaskSettings, limits: Limits) -> "Scorer":
        slot: dict[str, Any] = {}
        weights = {}
        for name, entry in task.rewards.items():
            slot[name] = dict(entry) if isinstance(entry, dict) else entry
            try:
                weights[name] = Schedule.parse(slot[name].pop("weight", 1) if isinstance(entry, dict) else 1)
            except ValueError as error:
                raise ConfigError(f"task.rewards.{name}.weight: {error}") from None
        return cls(registry.reward.build(slot, "task.rewards", limits), weights, task.correct or next(iter(slot)))

    async def score(self, trace: Trace, context: Context) -> None:
        """Fill in the trace's scores and reward. A reward that returns None does not apply, which is not a 0."""
        scores = await asyncio.gather(*(_score(reward, trace, context) for reward in self.rewards))
        trace.scores = dict(zip(self.weights, scores, strict=True))
        trace.correctness = trace.scores[self.correct]
        if trace.scored:
            applied = {name: score for name, score in trace.scores.items() if score is not None}
            trace.reward = sum(self.weights[name].at(context.progress) * score for name, score in applied.items())


async def _score(reward: Component, trace: Trace, context: Context) -> float | None:
    score = await reward.run(trace, context)
    if score is None:
        return None
    if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
        raise ConfigError(
            f"The reward '{reward.name}' must return a finite number or None, but returned {score!r:.100}."
        )
    return float(score)
