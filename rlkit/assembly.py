"""From a plan to the parts of a run: its cluster, its named models and its loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial

from rlkit.algorithm.measuring import Measurer
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.cluster.placement import find_device
from rlkit.cluster.restarts import Restarts
from rlkit.core.components import stateful
from rlkit.core.protocols import Chunks, Cluster, Sampling
from rlkit.core.state import Stateful
from rlkit.core.trace import NamedModel
from rlkit.loop import Loop
from rlkit.model.classifier import Classifier
from rlkit.model.spec import PolicySpec
from rlkit.plan import Plan
from rlkit.records.recorder import Recorder
from rlkit.records.terminal import Terminal
from rlkit.recovery.backoff import BackingOff
from rlkit.recovery.checkpoints import Checkpoints
from rlkit.recovery.keeper import GlobalRandomness, Keeper
from rlkit.recovery.resume import Start
from rlkit.recovery.stopping import Stop
from rlkit.rollout.guard import IdleGuard
from rlkit.rollout.order import DataOrder
from rlkit.rollout.stream import GroupStream
from rlkit.tasks.chat import Chat, Prompt
from rlkit.tasks.episodes import Player
from rlkit.tasks.evaluation import Evaluator


@asynccontextmanager
async def started_cluster(plan: Plan, restarts: Restarts, terminal: Terminal) -> AsyncIterator[Cluster]:
    """Each back end is imported only when it is used."""
    placement, spec = plan.placement, _policy_spec(plan)
    if placement.backend == "embedded":
        from rlkit.cluster.embedded import EmbeddedCluster

        with closing(EmbeddedCluster(spec, placement.device)) as embedded:
            if embedded.note:
                terminal.warn(embedded.note)
            yield embedded
        return

    from rlkit.cluster.local_ray import local_ray

    with local_ray():
        from rlkit.cluster.ray_cluster import Layout, RayCluster

        layout = Layout(placement.learners, placement.zero_stage, plan.settings.plugins, plan.settings.cluster.deadline)
        async with RayCluster.start(spec, layout, restarts) as cluster:
            if cluster.note:
                terminal.warn(cluster.note)
            yield cluster


def named_model(plan: Plan, name: str) -> NamedModel:
    chat = Chat(plan.named[name].tokenizer, {})
    device = find_device(plan.settings.models[name].device, f"models.{name}.device")
    return Classifier(plan.named[name], device, lambda messages: chat.encode(messages, reply_follows=False)[1])


def plugged_state(plan: Plan) -> dict[str, Stateful]:
    """What the driver's components keep, and the generators that they may draw from."""
    rewards = [reward.component for reward in plan.scorer.rewards]
    return stateful(rewards) | plan.algorithm.components | {"random": GlobalRandomness()}


def assemble(
    plan: Plan, backend: Cluster, models: dict[str, NamedModel], recorder: Recorder, start: Start, stop: Stop
) -> Loop:
    assert plan.pretrained
    settings, algorithm, seed = plan.settings, plan.algorithm, plan.settings.seed
    rollout, trainer = settings.rollout, settings.trainer
    chunks = Chunks(rollout.max_sequences, trainer.micro_batch_tokens)
    cluster = BackingOff(backend, chunks, plan.placement.hardware, recorder.terminal.warn)

    sampling = Sampling(rollout.max_response_tokens, rollout.temperature, rollout.top_p)
    player = Player(cluster, plan.chat, plan.scorer, sampling, rollout.group_size, models)
    eval_sampling = Sampling(settings.eval_response_tokens, settings.eval.temperature, settings.eval.top_p)
    examinee = replace(player, sampling=eval_sampling, group_size=settings.eval.samples)
    train, held_out = plan.material.of("train"), plan.material.evaluation_sets()
    weights = [source.settings.weight for source in train if source.settings.weight]
    order: DataOrder[Prompt] = DataOrder(list(train.values()), seed, weights)
    guard = IdleGuard(trainer.max_idle_steps, algorithm.whitens_noise)

    own: dict[str, Stateful] = {"order": order, "guard": guard, "chunks": cluster, "records": recorder}
    own |= algorithm.own_state
    store, tokenizer = Checkpoints.of(recorder.folder.path), plan.pretrained.tokenizer
    measurer = Measurer(cluster, plan.exact_sampler)
    top_up = partial(algorithm.top_up, plan.scorer.weights, models)
    return Loop(
        cluster=cluster,
        groups=GroupStream(order, player.play, algorithm.judge, top_up, rollout.max_refills, seed),
        algorithm=algorithm,
        planner=UpdatePlanner(trainer, algorithm, measurer, seed),
        guard=guard,
        evaluator=Evaluator(examinee, held_out, seed) if held_out else None,
        recorder=recorder,
        keeper=Keeper(store, cluster, recorder, guard, stop, trainer, start, tokenizer, own, plugged_state(plan)),
        stop=stop,
        limits=replace(plan.limits, vocabulary=len(tokenizer), first_steps=start.horizon),
        trainer=trainer,
        seed=seed,
    )


def _policy_spec(plan: Plan) -> PolicySpec:
    assert plan.pretrained
    rollout, trainer = plan.settings.rollout, plan.settings.trainer
    return PolicySpec(
        folder=plan.pretrained.folder,
        precision=plan.placement.precision,
        stop_ids=plan.pretrained.stop_ids,
        max_length=plan.material.max_length,
        temperature=rollout.temperature,
        max_sequences=rollout.max_sequences,
        micro_batch_tokens=trainer.micro_batch_tokens,
        objective=plan.algorithm.objective,
        weight_decay=trainer.weight_decay,
        max_grad_norm=trainer.max_grad_norm,
        with_reference=plan.settings.algorithm.kl.needs_reference and trainer.steps > 0,
        critic=plan.algorithm.critic if trainer.steps else None,
    )
