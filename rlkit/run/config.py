"""The first stage of a plan: the config's components, built and checked together. No data or model is read yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rlkit.algorithm.pipeline import Algorithm
from rlkit.config import registry
from rlkit.config.plugins import load_plugins
from rlkit.config.settings import Settings
from rlkit.config.slots import is_path
from rlkit.core.errors import ConfigError
from rlkit.core.hub import Unavailable
from rlkit.records.terminal import Terminal
from rlkit.records.tracking import check_tracking
from rlkit.rewards.auto import with_reward_chosen
from rlkit.rollout.tasks import TaskSpecs
from rlkit.run.combinations import conflicts, data_conflicts
from rlkit.run.roles import ModelRoles


@dataclass(frozen=True)
class CheckedConfig:
    settings: Settings
    algorithm: Algorithm
    tasks: TaskSpecs
    roles: ModelRoles
    chosen_rewards: set[str]  # by the golds, under task.rewards=auto


@dataclass(frozen=True)
class Findings:
    """What planning has to tell the user, short of an error."""

    dry_run: bool
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def warn(self, warning: str | None) -> None:
        if warning:
            self.warnings.append(warning)

    @contextmanager
    def unless_unavailable(self, subject: str) -> Iterator[None]:
        """A dry run goes on without what it cannot fetch."""
        try:
            yield
        except Unavailable as error:
            if not self.dry_run:
                raise
            self.unchecked.append(f"{subject}. {error}")


def check_config(settings: Settings, terminal: Terminal) -> CheckedConfig:
    check_tracking(settings.log.wandb)
    load_plugins(settings.plugins)
    for key, names in settings.removed.items():
        slot = key if key in registry.BY_SLOT else f"task.{key.rpartition('.')[2]}"  # a source's
        for name in names:
            if not (slot == "task.rewards" and is_path(name)):  # a reward given by path is not registered
                registry.BY_SLOT[slot].require(name, key)
    settings, chosen_rewards = with_reward_chosen(_with_replies_as_groups(settings))
    algorithm = Algorithm(settings.algorithm, settings.limits)
    tasks = TaskSpecs(settings, terminal.warn)
    roles = ModelRoles(settings, algorithm, [*tasks.components, *algorithm.components])
    reasons = list(data_conflicts(settings, algorithm))
    if roles.training and not settings.learns_from_data:
        for spec in (spec for source, spec in tasks.by_source.items() if source.split == "train"):
            reasons += conflicts(algorithm, settings.limits, spec.rewards, spec.env.environment)
    reasons += roles.conflicts()
    if reasons:
        raise ConfigError("\n".join(dict.fromkeys(reasons)))
    return CheckedConfig(settings, algorithm, tasks, roles, chosen_rewards)


def _with_replies_as_groups(settings: Settings) -> Settings:
    """A row of a data set is a group of its one reply, or of a pair, whatever the model's file says."""
    if not settings.learns_from_data:
        return settings
    (name,) = settings.algorithm.loss
    registry.loss.require(name, "algorithm.loss")
    rollout = settings.rollout.model_copy(update={"group_size": 2 if registry.loss.entries[name].traits.pairs else 1})
    return settings.model_copy(update={"rollout": rollout})
