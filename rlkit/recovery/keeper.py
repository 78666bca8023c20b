"""Keeping a run's state in step with its weights, and saving the two."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.core.files import as_os_error, cause_of
from rlkit.core.settings import TrainerSettings
from rlkit.core.state import Snapshot, Stateful
from rlkit.records.recorder import Recorder
from rlkit.recovery.backoff import BackingOff
from rlkit.recovery.checkpoints import Checkpoints
from rlkit.recovery.resume import Start
from rlkit.recovery.retention import best_step
from rlkit.recovery.stopping import Stop
from rlkit.rollout.guard import IdleGuard


class GlobalRandomness:
    """rlkit draws from none of these generators, but a plugin may."""

    def seed(self, seed: int) -> None:
        import torch

        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        import torch

        version, words, gauss = random.getstate()
        python = version, np.array(words), gauss
        return {"python": python, "numpy": np.random.get_state(), "torch": torch.get_rng_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import torch

        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])


@dataclass
class Keeper:
    """It takes a snapshot as each step ends. Until the next update, a checkpoint of that step can be written."""

    store: Checkpoints
    cluster: BackingOff
    recorder: Recorder
    guard: IdleGuard
    stop: Stop
    trainer: TrainerSettings
    start: Start
    save_inputs: Callable[[Path], None]  # writes the tokenizer, and any image processor
    own: dict[str, Stateful]  # rlkit's
    plugged: dict[str, Stateful]  # the components', and whatever else evaluation may touch
    step: int = 0
    _snapshot: Snapshot = field(init=False)
    _updates: int = 0

    async def restore(self) -> None:
        """Put the weights and every part as the checkpoint has them, if there is one."""
        if state := self.start.state:
            await self.cluster.restore(self.store.path(self.start.step))
            await self.cluster.publish()
            state.load_into(self.own | self.plugged)
        self.mark(self.start.step)
        self.prune()

    def mark(self, step: int) -> None:
        run = {name: getattr(self.start, name) for name in ("horizon", "experiment", "comparable_from")}
        self._snapshot = Snapshot.of(self.own | self.plugged, run=run)
        self.step, self._updates = step, self.cluster.updates

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """What happens within leaves no mark on training, so it does not matter whether a resumed run repeats it."""
        yield
        self._snapshot.load_into(self.plugged)

    @property
    def in_step(self) -> bool:
        """Whether the weights are still those of the snapshot."""
        return self._updates == self.cluster.updates

    @property
    def saved(self) -> Path | None:
        """The checkpoint that holds the present weights, if one does."""
        path = self.store.path(self.step)
        return path if self.in_step and path.is_dir() else None

    async def save(self) -> None:
        """A failure to write is reported and survived: the disk may have room again by the next time."""
        if not self.step or self.saved or not self.in_step:
            return
        self.recorder.terminal.working_on("saving a checkpoint")
        with self.stop.held_off():
            try:
                await self.store.write(self.step, self._fill)
                self.prune()
            except OSError as error:
                kept = "".join(f" That of step {step} is kept." for step in self.store.steps()[-1:])
                self.recorder.terminal.warn(
                    f"The checkpoint of step {self.step} was not saved: {cause_of(error)}.{kept}"
                )

    async def keep_if_best(self) -> None:
        if self.trainer.keep_best:
            if self._best([*self.store.steps(), self.step]) == self.step:
                await self.save()
            self.prune()

    def prune(self) -> None:
        assert self.trainer.keep_checkpoints is not None
        if not self.guard.skipping:
            self.store.prune(self.trainer.keep_checkpoints, {self._best(self.store.steps()), *self.start.kept})

    def _best(self, steps: list[int]) -> int | None:
        return best_step(self.trainer.keep_best, self.recorder.evaluations, steps)

    async def _fill(self, folder: Path) -> None:
        self.recorder.folder.sync()  # a checkpoint never runs ahead of the logs
        self._snapshot.write(folder, "state")
        await self.write_model(folder)

    async def write_model(self, folder: Path, *, weights_only: bool = False) -> None:
        await self.cluster.save(folder, weights_only=weights_only)
        try:
            self.save_inputs(folder)
        except Exception as error:
            raise as_os_error(error, folder) from None
