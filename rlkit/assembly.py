"""From a plan and its running models to the loop."""

from dataclasses import replace
from functools import partial

from rlkit.algorithm.measuring import Measurer
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.core.components import stateful
from rlkit.core.protocols import Sampling
from rlkit.core.state import Stateful
from rlkit.loop import Loop
from rlkit.plan import Plan
from rlkit.records.recorder import Recorder
from rlkit.recovery.checkpoints import Checkpoints
from rlkit.recovery.keeper import GlobalRandomness, Keeper
from rlkit.recovery.resume import Start
from rlkit.recovery.stopping import Stop
from rlkit.rollout.ahead import Lookahead
from rlkit.rollout.guard import IdleGuard
from rlkit.rollout.order import DataOrder
from rlkit.rollout.stream import GroupStream
from rlkit.starting import Running
from rlkit.tasks.episodes.player import Player
from rlkit.tasks.evaluation import Evaluator
from rlkit.tasks.rendering import Prompt


def plugged_state(plan: Plan) -> dict[str, Stateful]:
    """What the driver's components keep, and the generators that they may draw from."""
    return stateful(plan.cast.components) | {"random": GlobalRandomness()}


def assemble(plan: Plan, running: Running, recorder: Recorder, start: Start, stop: Stop) -> Loop:
    assert plan.pretrained
    settings, algorithm, seed = plan.settings, plan.algorithm, plan.settings.seed
    rollout, trainer = settings.rollout, settings.trainer
    cluster, models = running.cluster, running.models

    examinee = Player(
        actor="policy",
        sampler=cluster,
        environment=plan.setting.environment,
        rules=plan.rules,
        scorer=plan.scorer,
        sampling=Sampling(settings.eval_response_tokens, settings.eval.temperature, settings.eval.top_p),
        group_size=settings.eval.samples,
        models=models,
        reach=running.language["policy"].reach,
        at_once=None if plan.setting.single_turn else plan.memory.max_sequences * plan.placement.engines,
        batched=plan.placement.backend == "embedded",
        on_error=recorder.terminal.warn if settings.task.on_environment_error == "count" else None,
    )
    sampling, actor = Sampling(rollout.max_response_tokens, rollout.temperature, rollout.top_p), settings.actor
    sampler = running.language[actor].backend if trainer.steps else cluster
    player = replace(examinee, actor=actor, sampler=sampler, sampling=sampling, group_size=rollout.group_size)
    player = replace(player, batched=examinee.batched or actor != "policy")
    train, held_out = plan.material.of("train"), plan.material.evaluation_sets()
    weights = [source.settings.weight for source in train if source.settings.weight]
    order: DataOrder[Prompt] = DataOrder(list(train.values()), seed, weights)
    guard = IdleGuard(trainer.max_idle_steps, algorithm.whitens_noise, recorder.ratings)

    top_up = partial(algorithm.top_up, plan.scorer.weights, models)
    # Sampled ahead, a group that its own step had no room for would be too old for the next.
    stream = GroupStream(
        order, player.play, algorithm.judge, top_up, rollout.max_refills, seed, not rollout.max_staleness
    )
    groups = Lookahead(
        stream,
        rollout.max_staleness,
        rollout.pause_for_updates,
        models,
        lambda: stop.signal is not None,
        bool(start.changes),
    )

    own: dict[str, Stateful] = {"order": order, "ahead": groups, "guard": guard, "chunks": cluster, "records": recorder}
    own |= algorithm.own_state
    store, tokenizer = Checkpoints.of(recorder.folder.path), plan.pretrained.tokenizer
    reference = running.language.get("reference")
    measurer = Measurer(cluster, plan.exact_sampler, reference.score if reference else None)
    measurer = replace(measurer, logged=("image_attention",) if settings.log.image_attention else ())
    return Loop(
        cluster=cluster,
        groups=groups,
        algorithm=algorithm,
        planner=UpdatePlanner(trainer, algorithm, measurer, seed),
        guard=guard,
        evaluator=Evaluator(examinee, held_out, seed) if held_out else None,
        recorder=recorder,
        keeper=Keeper(
            store, cluster, recorder, guard, stop, trainer, start, plan.pretrained.save_inputs, own, plugged_state(plan)
        ),
        stop=stop,
        limits=replace(plan.limits, vocabulary=len(tokenizer), first_steps=start.horizon),
        trainer=trainer,
        seed=seed,
    )
