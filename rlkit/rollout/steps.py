"""The steps of a run: up to its last one or a signal, or fewer if it has stopped learning."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rlkit.core.context import Context, Limits, RngStream, seeded_rng
from rlkit.core.errors import RunError
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import Update, UpdateResult
from rlkit.core.ratings import Ratings
from rlkit.core.trace import Rollout, accuracy, is_flat

MAX_SKIPPED_UPDATES = 4  # in a row
HUGE_ADVANTAGE = 1e6
WEIGHED_OUT = "the advantage or the weighters"


class Finished(RunError):
    """The run ends early as a success, and this is only its message."""


class IdleGuard:
    """Halts a run after `limit` steps in a row in which no token had any credit. A limit of 0 never does.

    With `by_rewards`, credit does not count while every reward stays the same.
    """

    def __init__(self, limit: int, by_rewards: bool, ratings: Ratings) -> None:
        self.limit, self.by_rewards, self.ratings = limit, by_rewards, ratings
        # The evidence for each update skipped in a row: the policy's, and the critic's.
        self._streaks: dict[str, list[str]] = {"skipped": [], "critic_skipped": []}
        self._accuracies: list[float | None] = []
        self._causes: Counter[str] = Counter()

    def observe(self, rollout: Rollout, updates: list[Update], results: list[UpdateResult]) -> None:
        for update, result in zip(updates, results, strict=True):
            streak = self._streaks["skipped" if update.model == "policy" else "critic_skipped"]
            streak[:] = [] if math.isfinite(result.grad_norm) else [*streak, _evidence(update, result)]
        flat = [is_flat([trace.reward for trace in group]) for group in rollout.kept]
        traces = [trace for group in rollout.sampled for trace in group]
        share = None if self.ratings.means(traces) else accuracy(traces)
        all_equal = self.by_rewards and is_flat([trace.reward for group in rollout.kept for trace in group])
        samples = (sample for update in updates for sample in update.samples)
        has_credit = any(sample.advantages.any() or sample.ce_weights.any() for sample in samples)
        if has_credit and not (all_equal and self._accuracies[-1:] in ([], [share])):
            self._accuracies, self._causes = [], Counter()
        elif self.limit:
            self._accuracies.append(share)
            self._causes += rollout.dropped + Counter({"zero advantage": sum(flat), WEIGHED_OUT: flat.count(False)})

    @property
    def skipping(self) -> bool:
        """Whether the last update was skipped, so that the weights may be beyond saving."""
        return any(self._streaks.values())

    def verdict(self) -> RunError | None:
        """Why the run must end before its last step, if it must."""
        if len(streak := max(self._streaks.values(), key=len)) >= MAX_SKIPPED_UPDATES:
            reason = f"The last {len(streak)} updates had gradients that were not finite, and changed no weight."
            return RunError(f"{reason} {streak[-1]}")
        if not 0 < self.limit <= (idle := len(self._accuracies)):
            return None
        causes = ", ".join(f"{cause}: {count}" for cause, count in self._causes.items())
        reason = f"Nothing to train on for {idle} steps in a row (groups lost to {causes})."
        if set(self._accuracies) == {1}:
            return Finished(f"{reason} Every answer was right: the task is solved.")
        if set(self._accuracies) == {0}:
            return RunError(
                f"{reason} Every answer was wrong: the task is out of reach. Read the responses in rollouts/, then "
                "raise rollout.max_response_tokens or rollout.group_size, or try easier data or a stronger model."
            )
        return RunError(
            f"{reason} If the samples of a prompt never differ in reward, check task.rewards or raise "
            "rollout.temperature. Otherwise relax algorithm.filters or algorithm.weighters."
        )

    def state_dict(self) -> dict[str, Any]:
        return {**self._streaks, "accuracies": self._accuracies, "causes": self._causes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accuracies, self._causes = state["accuracies"], state["causes"]
        self._streaks = {name: state.get(name, []) for name in self._streaks}
        for streak in self._streaks.values():
            if len(streak) >= MAX_SKIPPED_UPDATES:  # the remedy may be in a plugin's code, so try again
                streak.clear()


@dataclass(frozen=True)
class Steps:
    limits: Limits
    seed: int
    guard: IdleGuard
    stop: StopSignal
    stalled: Callable[[], str | None] = lambda: None  # says so if `trainer.patience` has run out

    def context(self, step: int) -> Context:
        return Context(step, self.limits, seeded_rng(self.seed, RngStream.COMPONENTS, step))

    def after(self, step: int) -> Iterator[Context]:
        self.stop.check()
        while not self.is_last(step):
            step += 1
            yield self.context(step)
            self.stop.check()

    def is_last(self, step: int) -> bool:
        return step >= self.limits.steps or self.verdict(step) is not None

    def verdict(self, step: int) -> RunError | None:
        """Why the run ends at this step, if it does so early."""
        reason = self.stalled() if step < self.limits.steps else None
        return self.guard.verdict() or (Finished(reason) if reason else None)

    def observe(self, rollout: Rollout, updates: list[Update], results: list[UpdateResult]) -> None:
        self.guard.observe(rollout, updates, results)


def _evidence(update: Update, result: UpdateResult) -> str:
    """The first stage at which the numbers went wrong."""
    if update.model == "critic":
        return f"They were the critic's updates, and its loss was {result.totals.loss:.3g}. Lower algorithm.critic.lr."
    largest = max(float(abs(sample.advantages).max()) for sample in update.samples)
    if not math.isfinite(result.totals.sampler_gap):
        return "The model's log-probs were not finite: it has diverged. Go back a checkpoint, with a lower trainer.lr."
    if largest > HUGE_ADVANTAGE:
        return f"An advantage was {largest:.3g}. Check the size of the rewards, and algorithm.advantage."
    if not math.isfinite(result.totals.loss):
        return f"The log-probs were finite, but the loss was {result.totals.loss}. Check algorithm.loss."
    return (
        f"The loss was finite ({result.totals.loss:.3g}), so the fault is in the backward pass. Look for a root or "
        "a logarithm of 0 in algorithm.loss, or try model.dtype=fp32 or a lower trainer.lr."
    )
