"""Where a run's training and evaluation tasks come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from rlkit.core import registry
from rlkit.core.context import Limits
from rlkit.core.errors import ConfigError
from rlkit.core.hub import is_hub_name
from rlkit.core.registry import Component
from rlkit.core.settings import Settings, TaskSettings
from rlkit.core.trace import Task
from rlkit.tasks.loading import load_tasks

Split = Literal["train", "eval"]
GENERATED = "generated"


@dataclass(frozen=True)
class Splits:
    sources: dict[Split, str]  # those that the run uses
    generator: Component | None
    task: TaskSettings
    max_eval_prompts: int | None

    @classmethod
    def build(cls, settings: Settings, limits: Limits) -> "Splits":
        task = settings.task
        wanted: dict[Split, str | None] = {"train": task.train if limits.steps else None, "eval": task.eval}
        sources = {split: source for split, source in wanted.items() if source is not None}
        generators = registry.generator.build(task.generator, "task.generator", limits)
        for split, source in sources.items():
            if source == GENERATED and len(generators) != 1:
                raise ConfigError(f"task.{split} is '{GENERATED}', so task.generator must name one generator.")
            if source != GENERATED and not is_hub_name(source) and not Path(source).expanduser().exists():
                raise ConfigError(f"task.{split}: there is no file {source} (looked from {Path.cwd()}).")
        return cls(sources, generators[0] if generators else None, task, settings.eval.max_prompts)

    def describe(self, split: Split) -> str:
        return str(self.generator) if self.sources[split] == GENERATED else self.sources[split]

    def load(self, split: Split) -> Sequence[Task]:
        try:
            tasks = self._all(split)
        except ConfigError as error:
            raise type(error)(f"task.{split}: {error}") from None
        if split == "train" or self.max_eval_prompts is None or len(tasks) <= self.max_eval_prompts:
            return tasks
        # The same ones under every seed, and from all over a file that may be sorted.
        chosen = np.random.default_rng(0).permutation(len(tasks))[: self.max_eval_prompts]
        return [tasks[index] for index in np.sort(chosen)]

    def _all(self, split: Split) -> Sequence[Task]:
        if self.sources[split] != GENERATED:
            return load_tasks(self.sources[split], prompt_key=self.task.prompt_key, answer_key=self.task.answer_key)
        assert self.generator
        tasks = list(self.generator(split))
        if not tasks or not all(isinstance(task, Task) for task in tasks):
            raise ConfigError(f"the generator '{self.generator.name}' must return one or more rlkit.Task objects.")
        return tasks
