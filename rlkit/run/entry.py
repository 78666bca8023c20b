"""From a composed config to a finished run."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf

from rlkit.config.plugins import named_modules
from rlkit.config.settings import Settings
from rlkit.config.validation import validate
from rlkit.core import secrets
from rlkit.core.errors import ConfigError
from rlkit.core.interrupts import StopSignal
from rlkit.records.checkpoint.code import UserCode
from rlkit.records.checkpoint.resume import check_ours
from rlkit.records.checkpoint.retention import with_keep_checkpoints
from rlkit.records.folder import RunFolder
from rlkit.records.lock import locked
from rlkit.records.metric_names import check_evaluation_metric
from rlkit.records.metrics import data_source, is_a_loss
from rlkit.records.result import Result
from rlkit.records.terminal import Terminal, quiet_libraries
from rlkit.run.display import show
from rlkit.run.job import Job
from rlkit.run.plan import PartialPlan, Plan, make_plan
from rlkit.run.trial import audit
from rlkit.run.trial.replies import reward_models, scores_of

T = TypeVar("T")


def run(config: dict[str, Any], output_dir: Path) -> Result:
    settings, terminal = validate(Settings, config), Terminal()
    if settings.dry_run:
        with terminal.live():
            plan, _ = _plan(settings, terminal)
            terminal.working_on("auditing the rewards")
            with quiet_libraries():
                audit.show(_complete(_free_audit(plan, terminal)), terminal)
        terminal.say("Dry run: no weights were loaded.")
        return Result()
    with locked(output_dir, terminal.warn), terminal.live():
        check_ours(output_dir, keeps_best=bool(settings.trainer.keep_best))
        config = with_keep_checkpoints(config, RunFolder(output_dir))
        settings = validate(Settings, config)
        (plan, code), stop = _plan(settings, terminal), StopSignal()
        assert isinstance(plan, Plan)
        if plan.placement.address:
            from rlkit.cluster.ray.joined import check_shared

            folders = {key: model.folder for key, model in plan.models.items()}
            check_shared(plan.placement.address, output_dir, folders, on_gpus=plan.placement.on_gpus)
        with quiet_libraries():
            terminal.working_on("fetching the weights")
            for model in plan.models.values():
                model.fetch_weights()
            with stop.catching():
                return _complete(Job(plan, code, _saved_form(config), output_dir, terminal, stop).run())


def _plan(settings: Settings, terminal: Terminal) -> tuple[PartialPlan, UserCode]:
    terminal.working_on("checking")
    plan = make_plan(settings, terminal)
    code = UserCode([*plan.roles.components, plan.algorithm.objective.loss], named_modules)
    _check_metrics(plan, code)
    show(plan, terminal)
    return plan, code


async def _free_audit(plan: PartialPlan, terminal: Terminal) -> list[audit.Audited]:
    """A dry run loads no weights."""
    async with reward_models(plan.settings, plan.tasks, terminal.warn, with_weights=False) as models:
        return await audit.audit(plan, models)


def score(config: dict[str, Any], replies: Sequence[str]) -> list[dict[str, float | None]]:
    return _complete(scores_of(config, replies))


def _check_metrics(plan: PartialPlan, code: UserCode) -> None:
    settings = plan.settings
    wanted = {"trainer.keep_best": settings.trainer.keep_best}
    if settings.task.eval and (settings.log.final_metric or "").startswith("eval"):
        wanted["log.final_metric"] = settings.log.final_metric
    rewards = [reward.component for reward in plan.tasks.rewards]
    held_out = [table for source, table in plan.data.tables.items() if source.split == "eval"]
    is_all_read = len(held_out) == len(settings.task.eval)  # a dry run may not have fetched every set
    lacks_replies = settings.learns_from_data and is_all_read and not any(table.reply_columns for table in held_out)
    for key, name in wanted.items():
        if name and is_a_loss(name) and lacks_replies:
            raise ConfigError(f"{key}: no set of task.eval has replies of its own, so there is no '{name}'.")
        if name and (is_all_read or "source/" not in name):
            sources = {data_source(task) for table in held_out for task in table} if "source/" in name else set()
            check_evaluation_metric(key, name, settings, rewards, set(filter(None, sources)), code.trees.values())


def _saved_form(config: dict[str, Any]) -> str:
    """Running it again gives a new folder."""
    return OmegaConf.to_yaml(secrets.stored({**config, "output_dir": None, "resume": {"allow_changes": False}}))


def _complete(job: Coroutine[Any, Any, T]) -> T:
    """Run the job to its end, in a thread if this one already has an event loop, as a notebook's does."""
    if asyncio._get_running_loop():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: _complete(job)).result()
    # Not Runner.run, which puts off Ctrl-C until the next await: that could be a whole rollout away.
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(job)
