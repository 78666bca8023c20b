"""From a plan and its running models to the loop."""

from dataclasses import replace
from functools import partial

from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.config.components import stateful
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import Sampling
from rlkit.core.state import GlobalRandomness, Stateful
from rlkit.loop import Loop
from rlkit.records.checkpoint.manager import CheckpointManager
from rlkit.records.checkpoint.resume import ResumeState
from rlkit.records.checkpoint.store import CheckpointStore
from rlkit.records.logger import Logger
from rlkit.rollout.async_rollouts import AsyncRollouts
from rlkit.rollout.evaluation import Evaluator
from rlkit.rollout.runner import RolloutRunner
from rlkit.rollout.steps import IdleGuard, Steps
from rlkit.rollout.stream import DataOrder, GroupStream
from rlkit.run.models import RunningModels
from rlkit.run.plan import Plan


def plugged_state(plan: Plan) -> dict[str, Stateful]:
    """What the driver's components keep, and the generators that they may draw from."""
    return stateful(plan.roles.components) | {"random": GlobalRandomness()}


def assemble(plan: Plan, running: RunningModels, logger: Logger, start: ResumeState, stop: StopSignal) -> Loop:
    settings, algorithm, seed = plan.settings, plan.algorithm, plan.settings.seed
    rollout, trainer = settings.rollout, settings.trainer
    cluster, models = running.cluster, running.models

    eval_runner = RolloutRunner(
        actor="policy",
        sampler=cluster,
        environment=plan.env.environment,
        config=plan.episodes,
        scorer=plan.scorer,
        sampling=Sampling(settings.eval_response_tokens, settings.eval.temperature, settings.eval.top_p),
        group_size=settings.eval.samples,
        models=models,
        limits=running.language["policy"].limits,
        at_once=None if plan.env.single_turn else plan.memory.max_sequences * plan.placement.engines,
        batched=plan.placement.backend == "embedded",
        on_error=logger.terminal.warn if settings.task.on_environment_error == "count" else None,
    )
    sampling, actor = Sampling(rollout.max_response_tokens, rollout.temperature, rollout.top_p), settings.actor
    sampler = running.language[actor].backend if trainer.steps else cluster
    runner = replace(eval_runner, actor=actor, sampler=sampler, sampling=sampling, group_size=rollout.group_size)
    runner = replace(runner, batched=eval_runner.batched or actor != "policy")
    train, held_out = plan.data.of("train"), plan.data.evaluation_sets()
    weights = [source.settings.weight for source in train if source.settings.weight]
    order = DataOrder(list(train.values()), seed, weights)
    guard = IdleGuard(trainer.max_idle_steps, algorithm.whitens_noise, logger.ratings)

    # Sampled ahead, a group that its own step had no room for would be too old for the next.
    surplus = not rollout.max_staleness
    rollouts = AsyncRollouts(
        stream=GroupStream(order, runner.play, algorithm.shape_and_filter, rollout.max_refills, seed, surplus),
        top_up=partial(algorithm.top_up, plan.scorer.weights, models),
        staleness=rollout.max_staleness,
        pauses=rollout.pause_for_updates,
        models=models,
        stopping=lambda: stop.signal is not None,
        changed=bool(start.changes),
    )
    own: dict[str, Stateful] = {"order": order, "ahead": rollouts, "guard": guard, "chunks": cluster, "records": logger}
    checkpointer = CheckpointManager(
        store=CheckpointStore(logger.folder.path),
        cluster=cluster,
        logger=logger,
        stop=stop,
        trainer=trainer,
        start=start,
        save_inputs=plan.policy.save_inputs,
        updates=lambda: cluster.updates,
        may_prune=lambda: not guard.skipping,
        own=own | algorithm.own_state,
        plugged=plugged_state(plan),
    )
    reference = running.language["reference"].score if "reference" in running.language else None
    logged = ("image_attention",) if settings.log.image_attention else ()
    logprob_scorer = LogprobScorer(cluster, plan.exact_sampler, reference, logged)
    limits = replace(settings.limits, vocabulary=len(plan.policy.tokenizer), first_steps=start.horizon)
    return Loop(
        steps=Steps(limits, seed, guard, stop),
        rollouts=rollouts,
        planner=UpdatePlanner(trainer, algorithm, logprob_scorer, seed),
        cluster=cluster,
        evaluator=Evaluator(eval_runner, held_out, trainer.eval_every, seed),
        logger=logger,
        checkpointer=checkpointer,
    )
