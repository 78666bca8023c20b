"""The training loop. It is the same for every algorithm and every back end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rlkit.algorithm.pipeline import Algorithm
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.core.context import Context, Limits, Stream, generator
from rlkit.core.settings import TrainerSettings
from rlkit.records.metrics import StepReport
from rlkit.records.recorder import Recorder
from rlkit.recovery.backoff import BackingOff
from rlkit.recovery.keeper import Keeper
from rlkit.recovery.stopping import Stop
from rlkit.rollout.ahead import Lookahead
from rlkit.rollout.guard import Halt, IdleGuard
from rlkit.tasks.evaluation import Evaluator


@dataclass(frozen=True)
class Loop:
    cluster: BackingOff
    groups: Lookahead
    algorithm: Algorithm
    planner: UpdatePlanner
    guard: IdleGuard
    evaluator: Evaluator | None
    recorder: Recorder
    keeper: Keeper
    stop: Stop
    limits: Limits
    trainer: TrainerSettings
    seed: int

    async def run(self) -> Halt | None:
        """Go on to the last step, unless the guard halts the run.

        The step that it starts from, 0 or a checkpoint's, has been trained, and may still want its evaluation.
        """
        try:
            for step in range(self.keeper.step, self.limits.steps + 1):
                context = Context(step, self.limits, generator(self.seed, Stream.COMPONENTS, step))
                if step > self.keeper.step:
                    await self.train(context)
                if halt := self.guard.verdict():
                    await self.groups.close()
                await self.conclude(context, last=bool(halt) or step == self.limits.steps)
                if halt:
                    return halt
            return None
        finally:
            await self.groups.close()

    async def train(self, context: Context) -> None:
        seconds: dict[str, float] = {}
        self._busy()
        with self._phase("rollout", seconds):  # sample, score, shape, filter, refill
            rollout = await self.groups.collect(context)
        with self._phase("credit", seconds):  # advantages, token weighters, aggregator
            credits = await self.algorithm.credit(rollout.kept, context, self.planner.measurer)
            updates = await self.planner.plan(rollout.kept, credits, context)
        self.stop.check()
        with self.stop.held_off():  # between two updates, the weights are those of no step
            with self._phase("update", seconds):
                outcomes = [await self.cluster.update(update) for update in updates]
            with self._phase("drain", seconds):  # what is being sampled for later steps; an evaluation runs alone
                await self.groups.settle(wholly=bool(self.evaluator) and _due(context.step, self.trainer.eval_every))
            with self._phase("publish", seconds):
                if updates:
                    await self.cluster.publish()
            counts = rollout.sampled, rollout.kept, rollout.dropped, rollout.refills
            figures = seconds, context.metrics, self._busy()
            self.recorder.step(context.step, StepReport(*counts, credits, outcomes, *figures, self.guard.by_rewards))
            self.guard.observe(rollout, updates, outcomes)
            self.keeper.mark(context.step)

    async def conclude(self, context: Context, *, last: bool) -> None:
        step, trainer = context.step, self.trainer
        evaluator = self.evaluator if last or step == 0 or _due(step, trainer.eval_every) else None
        try:
            if last or _due(step, trainer.save_every):
                await self.keeper.save()
            self.stop.check()
            if evaluator and not self.recorder.has_line(step):
                self.recorder.terminal.working_on("evaluating")
                with self.keeper.undisturbed():
                    exams = await evaluator.play(context)
                self.stop.check()  # Ctrl-C may have ended a reward's own processes
                with self.stop.held_off():
                    self.recorder.evaluation(step, exams)
        finally:  # the step is done, whatever becomes of its evaluation
            with self.stop.held_off():
                self.recorder.end_step(step)
        if evaluator:
            await self.keeper.keep_if_best()
        self.stop.check()

    def _busy(self) -> dict[str, float]:
        return {part: stopwatch.lap() for part, stopwatch in self.cluster.busy.items()}

    @contextmanager
    def _phase(self, name: str, seconds: dict[str, float]) -> Iterator[None]:
        self.recorder.terminal.working_on(name)
        began = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - began


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
