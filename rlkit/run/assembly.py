"""From a plan and its running models to the loop."""

import asyncio
from contextlib import nullcontext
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
from rlkit.rollout.dispatch import Dispatcher
from rlkit.rollout.evaluation import Evaluator
from rlkit.rollout.order import DataOrder, SolvedPrompts
from rlkit.rollout.runner import RolloutRunner
from rlkit.rollout.scheduler import Scheduler, Scheduling
from rlkit.rollout.steps import IdleGuard, Steps
from rlkit.run.models import RunningModels
from rlkit.run.plan import Plan


def plugged_state(plan: Plan) -> dict[str, Stateful]:
    """What the driver's components keep, and the generators that they may draw from."""
    return stateful(plan.roles.components) | {"random": GlobalRandomness()}


def assemble(plan: Plan, running: RunningModels, logger: Logger, start: ResumeState, stop: StopSignal) -> Loop:
    settings, algorithm, seed = plan.settings, plan.algorithm, plan.settings.seed
    rollout, trainer = settings.rollout, settings.trainer
    cluster, models = running.cluster, running.models
    limits = replace(settings.limits, vocabulary=len(plan.policy.tokenizer), first_steps=start.horizon)
    reference = running.language["reference"].score if "reference" in running.language else None
    logged = ("image_attention",) if settings.log.image_attention else ()
    planner = UpdatePlanner(trainer, algorithm, LogprobScorer(cluster, plan.exact_sampler, reference, logged), seed)
    guard = IdleGuard(trainer.max_idle_steps, algorithm.whitens_noise, logger.ratings)
    eval_runner, runner = _runners(plan, running, logger)

    scheduling = Scheduling(
        limits=limits,
        seed=seed,
        max_refills=rollout.max_refills,
        staleness=rollout.max_staleness,
        pauses=rollout.pause_for_updates,
        launches_ahead=not stateful(plan.env.components),
        fixed_batches=runner.dispatcher.fixed_batches,
        filters_in_order=bool(stateful([*algorithm.shapers, *algorithm.filters])),
    )
    has_own_learners = plan.placement.backend == "ray" and not plan.placement.colocated
    order = _data_order(plan, scheduling)
    rollouts = Scheduler(
        settings=scheduling,
        order=order,
        runner=runner,
        shape_and_filter=algorithm.shape_and_filter,
        top_up=partial(algorithm.top_up, plan.scorer.weights, models),
        meanwhile=planner.score_early if has_own_learners else None,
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
    return Loop(
        steps=Steps(limits, seed, guard, stop),
        rollouts=rollouts,
        planner=planner,
        cluster=cluster,
        evaluator=Evaluator(eval_runner, plan.data.evaluation_sets(), trainer.eval_every, seed),
        logger=logger,
        checkpointer=checkpointer,
    )


def _runners(plan: Plan, running: RunningModels, logger: Logger) -> tuple[RolloutRunner, RolloutRunner]:
    """For evaluation, and for training."""
    settings, rollout, multi_turn = plan.settings, plan.settings.rollout, not plan.env.single_turn
    # Only this sampler repeats a run bit for bit, and it cannot if timing decides when new weights arrive.
    on_a_cpu = plan.placement.backend == "embedded" and plan.placement.device == "cpu"
    sampling = Sampling(settings.eval_response_tokens, settings.eval.temperature, settings.eval.top_p)
    evaluating = RolloutRunner(
        actor="policy",
        dispatcher=Dispatcher(running.cluster, sampling, multi_turn, fixed_batches=on_a_cpu),
        environment=plan.env.environment,
        config=plan.episodes,
        scorer=plan.scorer,
        group_size=settings.eval.samples,
        models=running.models,
        limits=running.language["policy"].limits,
        places=asyncio.Semaphore(running.occupancy.capacity) if multi_turn else nullcontext(),
        on_error=logger.terminal.warn if settings.task.on_environment_error == "count" else None,
    )
    served = settings.actor in settings.models and settings.models[settings.actor].url
    dispatcher = Dispatcher(
        sampler=running.language[settings.actor].backend if settings.trainer.steps else running.cluster,
        sampling=Sampling(rollout.max_response_tokens, rollout.temperature, rollout.top_p),
        multi_turn=multi_turn,
        fixed_batches=on_a_cpu and not (rollout.pause_for_updates or served),
        occupancy=running.occupancy,
    )
    return evaluating, replace(evaluating, actor=settings.actor, dispatcher=dispatcher, group_size=rollout.group_size)


def _data_order(plan: Plan, scheduling: Scheduling) -> DataOrder:
    train = plan.data.of("train")
    weights = [source.settings.weight for source in train if source.settings.weight]
    lag = scheduling.budget * (scheduling.staleness + 1) if scheduling.pauses else 0
    solved = SolvedPrompts([len(prompts) for prompts in train.values()], lag)
    return DataOrder(list(train.values()), scheduling.seed, weights, solved if plan.settings.task.skip_solved else None)
