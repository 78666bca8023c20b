"""The guard against a run that has nothing to train on, or whose updates are all skipped."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rlkit.core.errors import RunError
from rlkit.core.protocols import Outcome, Update
from rlkit.core.trace import accuracy
from rlkit.rollout.stream import Rollout

MAX_SKIPPED_UPDATES = 4  # in a row


@dataclass(frozen=True)
class Halt:
    """Why a run ended before its last step."""

    error: RunError
    solved: bool = False  # then it is a success, and the error only a message


class IdleGuard:
    """Halts a run after `limit` steps in a row in which no token had any credit. A limit of 0 never does."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._skipped = 0
        self._accuracies: list[float | None] = []
        self._causes: Counter[str] = Counter()

    def observe(self, rollout: Rollout, updates: list[Update], outcomes: list[Outcome]) -> Halt | None:
        for outcome in outcomes:
            self._skipped = 0 if math.isfinite(outcome.grad_norm) else self._skipped + 1
        if self._skipped >= MAX_SKIPPED_UPDATES:
            advice = "Check the loss, the size of the rewards, and trainer.lr."
            return Halt(RunError(f"The last {self._skipped} updates had gradients that were not finite. {advice}"))
        if has_credit(updates):
            self._accuracies.clear()
            self._causes.clear()
            return None
        self._accuracies.append(accuracy([trace for group in rollout.sampled for trace in group]))
        self._causes += rollout.dropped + Counter({"zero advantage": len(rollout.kept)})
        if len(self._accuracies) != self.limit:
            return None
        causes = ", ".join(f"{cause}: {count}" for cause, count in self._causes.items())
        reason = f"Nothing to train on for {self.limit} steps in a row (groups lost to {causes}). {self._diagnosis()}"
        return Halt(RunError(reason), solved=set(self._accuracies) == {1})

    def _diagnosis(self) -> str:
        if set(self._accuracies) == {1}:
            return "Every answer was right: the task is solved."
        if set(self._accuracies) == {0}:
            return (
                "Every answer was wrong: the task is out of reach. Read the responses in rollouts/, then raise "
                "rollout.max_response_tokens or rollout.group_size, or try easier data or a stronger model."
            )
        return "The samples of a prompt never differed in reward. Check task.rewards, or raise rollout.temperature."


def has_credit(updates: Iterable[Update]) -> bool:
    return any(sample.advantages.any() or sample.ce_weights.any() for update in updates for sample in update.samples)
