"""From a plan and its running models to the loop."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.config.components import stateful
from rlkit.core.context import Limits
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import Sampling
from rlkit.core.state import GlobalRandomness, Stateful
from rlkit.data.loading import Split
from rlkit.loop import Loop
from rlkit.records.checkpoint.manager import CheckpointManager
from rlkit.records.checkpoint.resume import ResumeState
from rlkit.records.checkpoint.retention import stalled
from rlkit.records.checkpoint.store import CheckpointStore
from rlkit.records.logger import Logger
from rlkit.rollout.dispatch import Dispatcher
from rlkit.rollout.evaluation import Evaluator
from rlkit.rollout.examples import DataBatches
from rlkit.rollout.order import DataOrder, SolvedPrompts
from rlkit.rollout.runner import RolloutRunner, SourceTask
from rlkit.rollout.scheduler import Scheduler, Scheduling
from rlkit.rollout.steps import IdleGuard, Steps
from rlkit.run.models import RunningModels
from rlkit.run.plan import Plan


def plugged_state(plan: Plan) -> dict[str, Stateful]:
    """What the driver's components keep, and the generators that they may draw from."""
    return plan.tasks.stateful | stateful(plan.algorithm.components) | {"random": GlobalRandomness()}


def assemble(plan: Plan, running: RunningModels, logger: Logger, start: ResumeState, stop: StopSignal) -> Loop:
    settings, algorithm, seed = plan.settings, plan.algorithm, plan.settings.seed
    trainer, cluster = settings.trainer, running.cluster
    limits = replace(settings.limits, vocabulary=len(plan.policy.tokenizer), first_steps=start.horizon)
    reference = running.language["reference"].score if "reference" in running.language else None
    logged = ("image_attention",) if settings.log.image_attention else ()
    planner = UpdatePlanner(trainer, algorithm, LogprobScorer(cluster, plan.exact_sampler, reference, logged), seed)
    guard = IdleGuard(trainer.max_idle_steps, algorithm.whitens_noise, logger.ratings)
    rollouts: Scheduler | DataBatches
    if settings.learns_from_data:
        rollouts = DataBatches(_data_order(plan, None), running.models)
    else:
        rollouts = _scheduler(plan, running, _runner(plan, running, logger, "train"), planner, limits, start, stop)
    own: dict[str, Stateful] = {"order": rollouts.order, "ahead": rollouts, "guard": guard, "chunks": cluster}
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
        own=own | {"records": logger} | algorithm.own_state,
        plugged=plugged_state(plan),
    )
    held_out = plan.data.evaluation_sets(), plan.data.held_out_replies()
    return Loop(
        steps=Steps(limits, seed, guard, stop, lambda: stalled(settings, logger.evaluations)),
        rollouts=rollouts,
        planner=planner,
        cluster=cluster,
        evaluator=Evaluator(
            _runner(plan, running, logger, "eval"), *held_out, planner.held_out, trainer.eval_every, seed
        ),
        logger=logger,
        checkpointer=checkpointer,
    )


def _scheduler(
    plan: Plan,
    running: RunningModels,
    runner: RolloutRunner,
    planner: UpdatePlanner,
    limits: Limits,
    start: ResumeState,
    stop: StopSignal,
) -> Scheduler:
    rollout, algorithm = plan.settings.rollout, plan.algorithm
    scheduling = Scheduling(
        limits=limits,
        seed=plan.settings.seed,
        max_refills=rollout.max_refills,
        staleness=rollout.max_staleness,
        pauses=rollout.pause_for_updates,
        launches_ahead=not any(stateful(env.components) for env in plan.tasks.envs.values()),
        fixed_batches=runner.dispatcher.fixed_batches,
        filters_in_order=bool(stateful([*algorithm.shapers, *algorithm.filters])),
    )
    lag = scheduling.budget * (scheduling.staleness + 1) if scheduling.pauses else 0
    has_own_learners = plan.placement.backend == "ray" and not plan.placement.colocated
    return Scheduler(
        settings=scheduling,
        order=_data_order(plan, lag if plan.settings.task.skip_solved else None),
        runner=runner,
        shape_and_filter=algorithm.shape_and_filter,
        top_up=partial(algorithm.top_up, runner.weights, running.models),
        meanwhile=planner.score_early if has_own_learners else None,
        stopping=lambda: stop.signal is not None,
        changed=bool(start.changes),
    )


def _runner(plan: Plan, running: RunningModels, logger: Logger, split: Split) -> RolloutRunner:
    settings, rollout, multi_turn = plan.settings, plan.settings.rollout, not plan.tasks.single_turn
    # Only this sampler repeats a run bit for bit, and it cannot if timing decides when new weights arrive.
    on_a_cpu = plan.placement.backend == "embedded" and plan.placement.device == "cpu"
    repeats = on_a_cpu and not any(spec.env.environment.traits.external for spec in plan.tasks.by_source.values())
    if split == "eval":
        actor, group_size = "policy", settings.eval.samples
        sampling = Sampling(settings.eval_response_tokens, settings.eval.temperature, settings.eval.top_p)
        dispatcher = Dispatcher(running.cluster, sampling, multi_turn, fixed_batches=repeats)
    else:
        actor, group_size = settings.actor, rollout.group_size
        served = actor in settings.models and settings.models[actor].url
        dispatcher = Dispatcher(
            sampler=running.language[actor].backend if settings.trainer.steps else running.cluster,
            sampling=Sampling(rollout.max_response_tokens, rollout.temperature, rollout.top_p),
            multi_turn=multi_turn,
            fixed_batches=repeats and not (rollout.pause_for_updates or served),
            occupancy=running.occupancy,
        )
    tasks = {
        source.name: SourceTask(spec.env.environment, plan.episodes[source], spec.scorer, not spec.env.single_turn)
        for source, spec in plan.tasks.by_source.items()
        if spec.scorer and source.split == split
    }
    return RolloutRunner(
        actor=actor,
        dispatcher=dispatcher,
        tasks=tasks,
        group_size=group_size,
        models=running.models,
        limits=running.language["policy"].limits,
        places=asyncio.Semaphore(running.occupancy.capacity) if multi_turn else nullcontext(),
        on_error=logger.terminal.warn if settings.task.on_environment_error == "count" else None,
    )


def _data_order(plan: Plan, lag: int | None) -> DataOrder:
    """With a `lag`, solved prompts are drawn less often."""
    train = plan.data.training_sets()
    weights = [source.settings.weight for source in train if source.settings.weight]
    solved = None if lag is None else SolvedPrompts([len(rows) for rows in train.values()], lag)
    return DataOrder(list(train.values()), plan.settings.seed, weights, solved)
