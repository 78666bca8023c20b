"""The bound on restarts, which the engine and the learners share."""

from collections.abc import Callable
from dataclasses import dataclass

from rlkit.core.errors import RunError, WorkerLost


@dataclass
class Restarts:
    limit: int
    warn: Callable[[str], None]
    spent: int = 0

    def spend(self, loss: WorkerLost, remedy: str) -> None:
        if self.spent == self.limit:
            raise RunError(
                f"{loss}, and the {self.limit} restarts of cluster.max_restarts are spent. Ray's logs say why "
                "(/tmp/ray/session_latest/logs). The same command resumes the run."
            ) from None
        self.spent += 1
        self.warn(f"{loss}. {remedy} (restart {self.spent} of at most {self.limit}).")
