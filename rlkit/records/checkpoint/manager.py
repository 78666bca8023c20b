"""Keeping a run's state in step with its weights, and saving the two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rlkit.config.settings import TrainerSettings
from rlkit.core.files import cause_of, writing
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import Cluster
from rlkit.core.state import Snapshot, Stateful
from rlkit.records.checkpoint.resume import ResumeState
from rlkit.records.checkpoint.retention import best_step
from rlkit.records.checkpoint.store import CheckpointStore
from rlkit.records.logger import Logger


@dataclass
class CheckpointManager:
    """It takes a snapshot as each step ends. Until the next update, a checkpoint of that step can be written."""

    store: CheckpointStore
    cluster: Cluster
    logger: Logger
    stop: StopSignal
    trainer: TrainerSettings
    start: ResumeState
    save_inputs: Callable[[Path], None]  # writes the tokenizer, and any image processor
    updates: Callable[[], int]  # how many the weights have had
    may_prune: Callable[[], bool]  # false while the weights may have diverged
    own: dict[str, Stateful]  # rlkit's
    plugged: dict[str, Stateful]  # the components', and whatever else evaluation may touch
    step: int = 0
    _snapshot: Snapshot = field(init=False)
    _updates: int = 0

    async def restore(self) -> None:
        """Put the weights and every part as the checkpoint has them, if there is one."""
        if state := self.start.state:
            await self.cluster.restore(self.store.path(self.start.step))
            await self.cluster.sync_weights()
            state.load_into(self.own | self.plugged)
        self._mark(self.start.step)
        self.prune()

    @contextmanager
    def advancing_to(self, step: int) -> Iterator[None]:
        """Between two updates the weights are those of no step, so a signal waits until the step is whole."""
        self.stop.check()
        with self.stop.held_off():
            yield
            self._mark(step)

    def _mark(self, step: int) -> None:
        run = {name: getattr(self.start, name) for name in ("horizon", "experiment", "comparable_from")}
        self._snapshot = Snapshot.of(self.own | self.plugged, run=run)
        self.step, self._updates = step, self.updates()

    @contextmanager
    def undoing_side_effects(self) -> Iterator[None]:
        """What happens within leaves no mark on training, so it does not matter whether a resumed run repeats it."""
        yield
        self._snapshot.load_into(self.plugged)
        self.stop.check()  # Ctrl-C may have ended a reward's own processes, and so changed its scores

    @property
    def in_step(self) -> bool:
        """Whether the weights are still those of the snapshot."""
        return self._updates == self.updates()

    @property
    def saved(self) -> Path | None:
        """The checkpoint that holds the present weights, if one does."""
        path = self.store.path(self.step)
        return path if self.in_step and path.is_dir() else None

    async def save_if_due(self, *, last: bool) -> None:
        if last or (self.trainer.save_every and self.step % self.trainer.save_every == 0):
            await self.save()
        self.stop.check()

    async def save(self) -> None:
        """A failure to write is reported and survived: the disk may have room again by the next time."""
        if not self.step or self.saved or not self.in_step:
            return
        self.logger.terminal.working_on("saving a checkpoint")
        with self.stop.held_off():
            try:
                await self.store.write(self.step, self._fill)
                self.prune()
            except OSError as error:
                kept = "".join(f" That of step {step} is kept." for step in self.store.steps()[-1:])
                self.logger.terminal.warn(f"The checkpoint of step {self.step} was not saved: {cause_of(error)}.{kept}")

    async def keep_if_best(self) -> None:
        if self.trainer.keep_best:
            if self._best([*self.store.steps(), self.step]) == self.step:
                await self.save()
            self.prune()

    def prune(self) -> None:
        assert self.trainer.keep_checkpoints is not None
        if self.may_prune():
            self.store.prune(self.trainer.keep_checkpoints, {self._best(self.store.steps()), *self.start.kept})

    def _best(self, steps: list[int]) -> int | None:
        return best_step(self.trainer.keep_best, self.logger.evaluations, steps)

    async def _fill(self, folder: Path) -> None:
        self.logger.folder.sync()  # a checkpoint never runs ahead of the logs
        self._snapshot.write(folder, "state")
        await self.write_model(folder)

    async def write_model(self, folder: Path, *, weights_only: bool = False) -> None:
        await self.cluster.save(folder, weights_only=weights_only)
        with writing(folder):
            self.save_inputs(folder)
