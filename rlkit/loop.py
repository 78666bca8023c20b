"""The training loop. It is the same for every algorithm and every back end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rlkit.algorithm.pipeline import Algorithm
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.core.context import Context, Limits, Stream, generator
from rlkit.core.protocols import Cluster
from rlkit.records.metrics import StepReport
from rlkit.records.recorder import Recorder
from rlkit.rollout.guard import Halt, IdleGuard
from rlkit.rollout.stream import GroupStream
from rlkit.tasks.chat import Prompt
from rlkit.tasks.evaluation import Evaluator


@dataclass(frozen=True)
class Loop:
    cluster: Cluster
    groups: GroupStream[Prompt]
    algorithm: Algorithm
    planner: UpdatePlanner
    guard: IdleGuard
    evaluator: Evaluator | None
    recorder: Recorder
    limits: Limits
    eval_every: int
    seed: int

    async def run(self) -> Halt | None:
        """Train for all the steps, unless the guard halts the run. Step 0 is the evaluation before training."""
        for step in range(self.limits.steps + 1):
            context = Context(step, self.limits, generator(self.seed, Stream.COMPONENTS, step))
            halt = await self.train(context) if step else None
            due = step in (0, self.limits.steps) or (self.eval_every and step % self.eval_every == 0)
            try:
                if self.evaluator and (due or halt):
                    self.recorder.terminal.working_on("evaluating")
                    self.recorder.evaluation(step, await self.evaluator.play(context))
            finally:  # the step is done, whatever becomes of its evaluation
                self.recorder.end_step(step)
            if halt:
                return halt
        return None

    async def train(self, context: Context) -> Halt | None:
        seconds: dict[str, float] = {}
        with self._phase("rollout", seconds):  # sample, score, shape, filter, refill
            rollout = await self.groups.collect(context)
        with self._phase("credit", seconds):  # advantages, token weighters, aggregator
            credits = await self.algorithm.credit(rollout.kept, context)
            updates = await self.planner.plan(rollout.kept, credits, context)
        with self._phase("update", seconds):
            outcomes = [await self.cluster.update(update) for update in updates]
        with self._phase("publish", seconds):
            if updates:
                await self.cluster.publish()

        report = StepReport(
            rollout.sampled, rollout.kept, rollout.dropped, rollout.refills, credits, outcomes, seconds, context.metrics
        )
        self.recorder.step(context.step, report)
        return self.guard.observe(rollout, updates, outcomes)

    @contextmanager
    def _phase(self, name: str, seconds: dict[str, float]) -> Iterator[None]:
        self.recorder.terminal.working_on(name)
        began = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - began
