"""The first stage of a plan: the config's components, built and checked together. No data or model is read yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rlkit.algorithm.pipeline import Algorithm
from rlkit.config.plugins import load_plugins
from rlkit.config.registry import BY_SLOT
from rlkit.config.settings import Settings
from rlkit.config.slots import is_path
from rlkit.core.errors import ConfigError
from rlkit.core.hub import Unavailable
from rlkit.envs.spec import EnvSpec
from rlkit.records.terminal import Terminal
from rlkit.records.tracking import check_tracking
from rlkit.rewards.auto import with_reward_chosen
from rlkit.rewards.scoring import Scorer
from rlkit.run.combinations import conflicts
from rlkit.run.roles import ModelRoles


@dataclass(frozen=True)
class CheckedConfig:
    settings: Settings
    algorithm: Algorithm
    scorer: Scorer
    env: EnvSpec
    roles: ModelRoles
    chosen_reward: str | None  # by the golds, under task.rewards=auto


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
        for name in names:
            if not (key == "task.rewards" and is_path(name)):  # a reward given by path is not registered
                BY_SLOT[key].require(name, key)
    settings, chosen_reward = with_reward_chosen(settings)
    limits = settings.limits
    algorithm = Algorithm(settings.algorithm, limits)
    scorer = Scorer(settings.task, limits, terminal.warn)
    env = EnvSpec(settings, limits)
    rewards = [reward.component for reward in scorer.rewards]
    roles = ModelRoles(settings, algorithm, [*rewards, *env.components, *algorithm.components])
    reasons = list(conflicts(algorithm, limits, scorer.rewards, env.environment)) if roles.training else []
    reasons += roles.conflicts()
    if reasons:
        raise ConfigError("\n".join(reasons))
    return CheckedConfig(settings, algorithm, scorer, env, roles, chosen_reward)
