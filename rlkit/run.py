"""From a composed config to a finished run."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from rlkit.algorithm.updates import UpdatePlanner
from rlkit.cluster.placement import find_device
from rlkit.core.errors import ComponentError, ConfigError
from rlkit.core.protocols import Cluster, Sampling
from rlkit.core.settings import Settings
from rlkit.core.trace import NamedModel
from rlkit.core.validation import validate
from rlkit.loop import Loop
from rlkit.model.checkpoint import Checkpoint
from rlkit.model.classifier import Classifier
from rlkit.model.spec import PolicySpec
from rlkit.plan import Plan
from rlkit.records.folder import RunFolder, check_unused
from rlkit.records.recorder import Recorder
from rlkit.records.result import Result
from rlkit.records.terminal import Terminal, quiet_libraries
from rlkit.rollout.guard import Halt, IdleGuard
from rlkit.rollout.order import DataOrder
from rlkit.rollout.stream import GroupStream
from rlkit.tasks.chat import Chat, Prompt
from rlkit.tasks.episodes import Player
from rlkit.tasks.evaluation import Evaluator


def run(config: dict[str, Any], output_dir: Path) -> Result:
    settings, terminal = validate(Settings, config), Terminal()
    if not settings.dry_run:
        check_unused(output_dir)
    with terminal.live():
        terminal.working_on("checking")
        plan = Plan.make(settings, terminal)
        plan.show(terminal)
        if settings.dry_run:
            terminal.say("Dry run: no weights were loaded.")
            return Result()
        with quiet_libraries():
            return _complete(_execute(plan, _saved_form(config), output_dir, terminal))


async def _execute(plan: Plan, config_yaml: str, output_dir: Path, terminal: Terminal) -> Result:
    checkpoint = plan.checkpoint
    assert checkpoint
    terminal.working_on("fetching the weights")
    for each in (checkpoint, *plan.named.values()):
        each.fetch_weights()
    terminal.working_on("loading the model")
    models = {name: _classifier(plan, name) for name in plan.named}
    _seed_globals(plan.settings.seed)
    async with _cluster(plan, policy_spec(plan, checkpoint), terminal) as cluster:
        with closing(RunFolder(output_dir, config_yaml, plan.settings.log.tokens)) as folder:
            recorder = Recorder(folder, terminal, plan.limits)
            try:
                halt = await _assemble(plan, cluster, models, recorder).run()
            except (ComponentError, ConfigError) as error:  # these leave the weights sound, so they are saved
                halt = Halt(error)
            if recorder.steps_done:
                terminal.working_on("saving the model")
                await folder.export(cluster.export, checkpoint.tokenizer)
    recorder.summary()
    if halt and not halt.solved:
        raise halt.error
    if halt:
        terminal.say(str(halt.error))
    return recorder.result


def policy_spec(plan: Plan, checkpoint: Checkpoint) -> PolicySpec:
    rollout, trainer = plan.settings.rollout, plan.settings.trainer
    return PolicySpec(
        folder=checkpoint.folder,
        precision=plan.placement.precision,
        stop_ids=checkpoint.stop_ids,
        max_length=plan.material.max_length,
        temperature=rollout.temperature,
        max_sequences=rollout.max_sequences,
        micro_batch_tokens=trainer.micro_batch_tokens,
        objective=plan.algorithm.objective,
        weight_decay=trainer.weight_decay,
        max_grad_norm=trainer.max_grad_norm,
        with_reference=plan.settings.algorithm.kl.needs_reference and trainer.steps > 0,
    )


@asynccontextmanager
async def _cluster(plan: Plan, spec: PolicySpec, terminal: Terminal) -> AsyncIterator[Cluster]:
    """Each back end is imported only when it is used."""
    placement = plan.placement
    if placement.backend == "embedded":
        from rlkit.cluster.embedded import EmbeddedCluster

        embedded = EmbeddedCluster(spec, placement.device)
        if embedded.note:
            terminal.warn(embedded.note)
        yield embedded
        return

    from rlkit.cluster.local_ray import local_ray

    with local_ray():
        from rlkit.cluster.ray_cluster import RayCluster

        async with RayCluster.start(spec, placement.learners, placement.zero_stage, plan.settings.plugins) as cluster:
            if cluster.note:
                terminal.warn(cluster.note)
            yield cluster


def _classifier(plan: Plan, name: str) -> NamedModel:
    chat = Chat(plan.named[name].tokenizer, {})
    device = find_device(plan.settings.models[name].device, f"models.{name}.device")
    return Classifier(plan.named[name], device, lambda messages: chat.encode(messages, reply_follows=False)[1])


def _assemble(plan: Plan, cluster: Cluster, models: dict[str, NamedModel], recorder: Recorder) -> Loop:
    settings, algorithm, seed = plan.settings, plan.algorithm, plan.settings.seed
    rollout, trainer = settings.rollout, settings.trainer
    sampling = Sampling(rollout.max_response_tokens, rollout.temperature, rollout.top_p)
    player = Player(cluster, plan.chat, plan.scorer, sampling, rollout.group_size, models)
    eval_sampling = Sampling(settings.eval_response_tokens, settings.eval.temperature, settings.eval.top_p)
    examinee = replace(player, sampling=eval_sampling, group_size=settings.eval.samples)
    train, held_out = plan.material.of("train"), plan.material.evaluation_sets()
    weights = [source.settings.weight for source in train if source.settings.weight]
    order: DataOrder[Prompt] = DataOrder(list(train.values()), seed, weights)
    reuse_sampler_logprobs = cluster.exact_sampler and rollout.top_p == 1
    return Loop(
        cluster=cluster,
        groups=GroupStream(order, player.play, algorithm.judge, rollout.max_refills, seed),
        algorithm=algorithm,
        planner=UpdatePlanner(trainer, algorithm.aggregator, algorithm.kl_coef, cluster, seed, reuse_sampler_logprobs),
        guard=IdleGuard(trainer.max_idle_steps),
        evaluator=Evaluator(examinee, held_out, seed) if held_out else None,
        recorder=recorder,
        limits=plan.limits,
        eval_every=trainer.eval_every,
        seed=seed,
    )


def _saved_form(config: dict[str, Any]) -> str:
    """The config as it is saved: running it again gives a new folder, and its text is not interpolated twice."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(item) for key, item in value.items()}
        if isinstance(value, list):
            return [literal(item) for item in value]
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(literal({**config, "output_dir": None}))


def _seed_globals(seed: int) -> None:
    """rlkit draws from none of these, but a plugin may, and each job of a sweep must start as it would alone."""
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _complete(job: Coroutine[Any, Any, Result]) -> Result:
    """Run the job to its end, in a thread if this one already has an event loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_complete, job).result()
    # Not Runner.run, which puts off Ctrl-C until the next await: that could be a whole rollout away.
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(job)
