"""The steps that a run takes: up to the last one, unless it stops early or is interrupted."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlkit.core.context import Context, Limits, RngStream, seeded_rng
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import Update, UpdateResult
from rlkit.core.trace import Rollout
from rlkit.rollout.early_stopping import IdleGuard


@dataclass(frozen=True)
class Steps:
    limits: Limits
    seed: int
    guard: IdleGuard
    stop: StopSignal

    def context(self, step: int) -> Context:
        return Context(step, self.limits, seeded_rng(self.seed, RngStream.COMPONENTS, step))

    def after(self, step: int) -> Iterator[Context]:
        self.stop.check()
        while not self.is_last(step):
            step += 1
            yield self.context(step)
            self.stop.check()

    def is_last(self, step: int) -> bool:
        return step >= self.limits.steps or self.guard.verdict() is not None

    def observe(self, rollout: Rollout, updates: list[Update], results: list[UpdateResult]) -> None:
        self.guard.observe(rollout, updates, results)
