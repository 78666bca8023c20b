"""Each source's rewards, environment and prompt format. Sources share the task's, unless they have their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlkit.config.components import Component, stateful
from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError
from rlkit.core.state import Stateful
from rlkit.data.loading import DataSource, sources_of
from rlkit.data.templating.prompt_template import PromptTemplate
from rlkit.envs.spec import EnvSpec
from rlkit.rewards.running import Reward
from rlkit.rewards.scoring import Scorer

Owner = int | None  # the place of a source among the run's, or None for the task itself


@dataclass(frozen=True)
class TaskSpec:
    scorer: Scorer | None  # None if nothing is sampled for the source, whose rows then have their own replies
    env: EnvSpec
    template: PromptTemplate

    @property
    def rewards(self) -> list[Reward]:
        return self.scorer.rewards if self.scorer else []


class TaskSpecs:
    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.settings, self.warn, self.sources = settings, warn, sources_of(settings)
        self.scorers: dict[Owner, Scorer] = {}
        self.envs: dict[Owner, EnvSpec] = {}
        self.by_source: dict[DataSource, TaskSpec] = {}
        for source in self.sources:
            try:
                self.by_source[source] = self._build(source)
            except ConfigError as error:
                if not source.settings.overrides:
                    raise
                raise ConfigError(f"{source.key} has keys of its own in place of the task's. {error}") from None

    @property
    def rewards(self) -> list[Reward]:
        return [reward for scorer in self.scorers.values() for reward in scorer.rewards]

    @property
    def components(self) -> list[Component]:
        return [component for _, own in self._components() for component in own]

    @property
    def stateful(self) -> dict[str, Stateful]:
        """Two sources may each have a component of one name."""
        return {
            name if owner is None else f"{name} of source {owner}": part
            for owner, components in self._components()
            for name, part in stateful(components).items()
        }

    @property
    def samples(self) -> bool:
        """Whether training or any evaluation needs a sampler."""
        return bool(self.scorers)

    @property
    def single_turn(self) -> bool:
        return all(spec.env.single_turn for spec in self.by_source.values() if spec.scorer)

    @property
    def room(self) -> int:
        """The most tokens that an environment may add to an episode."""
        return max((spec.env.room for spec in self.by_source.values() if spec.scorer), default=0)

    def _components(self) -> list[tuple[Owner, list[Component]]]:
        rewards = [(owner, [reward.component for reward in own.rewards]) for owner, own in self.scorers.items()]
        return rewards + [(owner, env.components) for owner, env in self.envs.items()]

    def _build(self, source: DataSource) -> TaskSpec:
        task, limits, from_data = source.task, self.settings.limits, self.settings.learns_from_data
        scorer = None
        if task.rewards and not (from_data and source.split == "train"):
            if (owner := self._owner(source, "rewards")) not in self.scorers:
                self.scorers[owner] = Scorer(task, limits, self.warn)
            scorer = self.scorers[owner]
        if (owner := self._owner(source, "environment", "tools")) not in self.envs:
            self.envs[owner] = EnvSpec(self.settings.model_copy(update={"task": task}), limits)
        # A data set's replies show the format themselves, and may not be in the one that a reward would ask for.
        needed: Any = scorer.instruction if scorer and not from_data else lambda task: None
        template = PromptTemplate(task.system_prompt, task.prompt_template, task.instruction, needed)
        return TaskSpec(scorer, self.envs[owner], template)

    def _owner(self, source: DataSource, *keys: str) -> Owner:
        """An evaluation set shares with a training source that has the same, and so knows its labels, for example."""

        def given(each: DataSource) -> str:
            return str([each.settings.overrides.get(key) for key in keys])

        if source.settings.overrides.keys().isdisjoint(keys):
            return None
        alike = [other for other in self.sources if other.split == "train" and given(other) == given(source)]
        named = [other for other in alike if other.name == source.name]
        return self.sources.index(named[0] if named else alike[0] if len(alike) == 1 else source)
