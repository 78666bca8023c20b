"""Where a run's training and evaluation tasks come from, and the checks on them that need no tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from rlkit.core import registry
from rlkit.core.components import Component
from rlkit.core.context import Limits
from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings, SourceSettings, TaskSettings
from rlkit.core.trace import Task
from rlkit.tasks.data import loading, sources
from rlkit.tasks.data.layout import Keys
from rlkit.tasks.data.pictures import Allowed
from rlkit.tasks.data.table import TaskTable
from rlkit.tasks.rewards.scoring import Scorer

Split = Literal["train", "eval"]
GENERATED = "generated"
MAX_GOLD_CHECKS = 20_000  # distinct ones; a symbolic gold takes some milliseconds


@dataclass(frozen=True)
class Source:
    split: Split
    name: str
    settings: SourceSettings
    key: str  # its place in the config


@dataclass(frozen=True)
class Splits:
    sources: list[Source]  # those that the run uses
    generator: Component | None
    task: TaskSettings
    scorer: Scorer

    @classmethod
    def build(cls, settings: Settings, scorer: Scorer, limits: Limits) -> "Splits":
        task = settings.task
        wanted: dict[Split, dict[str, SourceSettings]] = {
            "train": task.train if limits.steps else {},
            "eval": task.eval,
        }
        used = [
            Source(split, name, source, f"task.{split}" + f" ({name})" * (len(named) > 1))
            for split, named in wanted.items()
            for name, source in named.items()
        ]
        generators = registry.generator.build(task.generator, "task.generator", limits)
        for source in used:
            path = source.settings.path
            if path == GENERATED and len(generators) != 1:
                raise ConfigError(f"{source.key} is '{GENERATED}', so task.generator must name one generator.")
            if path != GENERATED and not sources.exists(path):
                raise ConfigError(f"{source.key}: there is no file {path} (looked from {Path.cwd()}).")
        return cls(used, generators[0] if generators else None, task, scorer)

    def describe(self, source: Source) -> str:
        return str(self.generator) if source.settings.path == GENERATED else source.settings.path

    def load(self, source: Source, warn: Callable[[str], None]) -> TaskTable:
        def note(text: str) -> None:
            warn(f"{source.key}: {text}")

        try:
            table = self._read(source)
            for text in table.notes:
                note(text)
            return self._with_usable_golds(self._with_repeats_handled(table, note), note)
        except ConfigError as error:
            raise type(error)(f"{source.key}: {error}") from None

    def _read(self, source: Source) -> TaskTable:
        own, task = source.settings, self.task
        if own.path != GENERATED:
            columns = own.prompt_key or task.prompt_key, own.answer_key or task.answer_key
            allowed = Allowed(task.max_image_pixels, task.fetch_image_urls)
            keys = Keys(*columns, self.scorer.needs_answers, task.image_key, allowed)
            splits = [own.split] if own.split else ["train"] if source.split == "train" else list(sources.EVAL_SPLITS)
            return loading.read([own.path], splits, own.subset, keys)
        assert self.generator
        tasks = list(self.generator(source.split))
        if not tasks or not all(isinstance(task, Task) for task in tasks):
            raise ConfigError(f"the generator '{self.generator.name}' must return one or more rlkit.Task objects.")
        return TaskTable.of(tasks, f"{self.generator.name} [{source.split}]")

    def _with_repeats_handled(self, table: TaskTable, note: Callable[[str], None]) -> TaskTable:
        firsts = np.sort(np.unique(table.prompt_digests, return_index=True)[1])
        if len(firsts) == len(table):
            return table
        repeats = len(table) - len(firsts)
        found = f"{repeats:,} of {len(table):,} rows repeat an earlier prompt ({len(firsts):,} are distinct)"
        if self.task.deduplicate:
            note(f"{found}, and were removed.")
            return table.select(firsts)
        note(f"{found}. Each is a group of its own; task.deduplicate=true removes them.")
        return table

    def _with_usable_golds(self, table: TaskTable, note: Callable[[str], None]) -> TaskTable:
        digests = table.answer_digests
        firsts = np.sort(np.unique(digests, return_index=True)[1]).tolist()
        if len(firsts) > MAX_GOLD_CHECKS:
            note(f"only the first {MAX_GOLD_CHECKS:,} of its {len(firsts):,} distinct answers were checked.")
        problems = {i: problem for i in firsts[:MAX_GOLD_CHECKS] if (problem := self.scorer.gold_problem(table[i]))}
        if not problems:
            return table
        bad, first = np.isin(digests, digests[list(problems)]), next(iter(problems.values()))
        if self.task.unreadable_answers == "refuse" or bad.all():
            remedy = "Check task.answer_key and task.rewards" + ", or set task.unreadable_answers=skip" * (
                not bad.all()
            )
            raise ConfigError(f"{first} ({bad.sum():,} of {len(table):,} rows are like it). {remedy}.")
        note(f"{bad.sum():,} of {len(table):,} rows were skipped for their answers. The first is {first}.")
        return table.select(~bad)


def overlap(train: list[TaskTable], held_out: TaskTable) -> int:
    """How many of the held-out prompts are also trained on."""
    return int(np.isin(held_out.prompt_digests, np.concatenate([table.prompt_digests for table in train])).sum())
