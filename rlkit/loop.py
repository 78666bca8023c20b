"""The training loop. It is the same for every algorithm and every back end."""

from contextlib import aclosing
from dataclasses import dataclass

from rlkit.algorithm.updates import UpdatePlanner
from rlkit.core.context import Context
from rlkit.core.protocols import Cluster
from rlkit.records.checkpoint.manager import CheckpointManager
from rlkit.records.logger import Logger
from rlkit.rollout.evaluation import Evaluator
from rlkit.rollout.examples import DataBatches
from rlkit.rollout.scheduler import Scheduler
from rlkit.rollout.steps import Steps


@dataclass(frozen=True)
class Loop:
    steps: Steps
    rollouts: Scheduler | DataBatches
    planner: UpdatePlanner
    cluster: Cluster
    evaluator: Evaluator
    logger: Logger
    checkpointer: CheckpointManager

    async def run(self) -> None:
        async with aclosing(self.rollouts):
            # The run starts from step 0 or a checkpoint, which may not have been evaluated yet.
            await self.save_and_evaluate(self.steps.context(self.checkpointer.step))
            for context in self.steps.after(self.checkpointer.step):
                await self.train(context)
                await self.save_and_evaluate(context)

    async def train(self, context: Context) -> None:
        self.logger.begin_step(context)
        with self.logger.phase("rollout"):  # sample, score, shape, filter, refill; or read a data set's replies
            rollout = await self.rollouts.collect(context)
        with self.logger.phase("credit"):  # advantages, token weights, minibatches
            credits = await self.planner.credit(rollout.kept, context)
            updates = await self.planner.plan(rollout.kept, credits, context)
        with self.checkpointer.advancing_to(context.step):  # a signal waits until the step is whole
            with self.logger.phase("update"):  # one optimizer step for each minibatch
                results = [await self.cluster.update(update) for update in updates]
            with self.logger.phase("drain"):  # wait for what is being sampled for later steps
                await self.rollouts.drain(wholly=self.evaluator.is_due(context.step))
            with self.logger.phase("publish"):  # the sampler gets the new weights
                if updates:
                    await self.cluster.sync_weights()
            self.logger.step(context, rollout, credits, results)
            self.steps.observe(rollout, updates, results)  # a run that cannot learn ends early

    async def save_and_evaluate(self, context: Context) -> None:
        last = self.steps.is_last(context.step)
        if last:
            await self.rollouts.aclose()
        evaluates = self.evaluator.is_due(context.step, last=last)
        with self.logger.ending_step(context.step):
            await self.checkpointer.save_if_due(last=last)
            if evaluates and not self.logger.has_logged(context.step):
                with self.logger.phase("evaluating"), self.checkpointer.undoing_side_effects():
                    evaluation = await self.evaluator.run(context)
                self.logger.evaluation(context.step, evaluation)
        if evaluates:
            await self.checkpointer.keep_if_best()
            if self.steps.is_last(context.step):  # which the evaluation may have decided
                await self.checkpointer.save()
