"""Where a run's training and evaluation tasks come from, and the checks on them that need no tokenizer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rlkit.core import registry
from rlkit.core.components import Component
from rlkit.core.context import Limits
from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings, SourceSettings, TaskSettings
from rlkit.core.trace import Task
from rlkit.tasks.data import loading, sources
from rlkit.tasks.data.columns import Keys
from rlkit.tasks.data.pictures import Allowed
from rlkit.tasks.data.table import TaskTable
from rlkit.tasks.rewards.scoring import Scorer
from rlkit.tasks.wording import template_fields

Split = Literal["train", "eval"]
GENERATED = "generated"
_COMMA_IN_A_NUMBER = re.compile(r"\d,\d")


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
        task, used = settings.task, sources_of(settings)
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
        if source.settings.path != GENERATED:
            keys = keys_of(source, self.task)
            keys = replace(keys, needs_answer=self.scorer.needs_answers)
            if not self.scorer.is_numeric:  # any other reward gets the answers as they were typed
                keys = replace(
                    keys, worked_solutions=bool(self.task.worked_solutions), decimal_comma=bool(keys.decimal_comma)
                )
            return loading.read([source.settings.path], splits_of(source), source.settings.subset, keys)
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
        bad = self._unusable_golds(table)
        if not bad.any():
            return table
        task = table[int(bad.argmax())]
        first = self.scorer.gold_problem(task)
        if self.task.unreadable_answers == "refuse" or bad.all():
            remedy = "Check task.answer_key and task.rewards"
            if _COMMA_IN_A_NUMBER.search(task.answer) and self.scorer.is_numeric:
                remedy += ", set task.decimal_comma=true if the comma is a decimal mark"
            if not bad.all():
                remedy += ", or set task.unreadable_answers=skip"
            raise ConfigError(f"{first} ({bad.sum():,} of {len(table):,} rows are like it). {remedy}.")
        note(f"{bad.sum():,} of {len(table):,} rows were skipped for their answers. The first is {first}.")
        return table.select(~bad)

    def _unusable_golds(self, table: TaskTable) -> NDArray[np.bool_]:
        """A built-in reward gives equal golds one verdict, unless the question tells a list from a decimal comma."""
        if self.scorer.checks_whole_rows:
            return np.array([bool(self.scorer.gold_problem(task)) for task in table], bool)
        digests, failed, doubtful = table.answer_digests, [], []
        for index in table.first_of_each_answer():
            if _COMMA_IN_A_NUMBER.search((task := table[index]).answer):
                doubtful.append(index)
            elif self.scorer.gold_problem(task):
                failed.append(index)
        bad = np.isin(digests, digests[failed])
        for index in np.flatnonzero(np.isin(digests, digests[doubtful])).tolist():
            bad[index] = bool(self.scorer.gold_problem(table[index]))
        return bad


def sources_of(settings: Settings) -> list[Source]:
    """Those that the run uses, training's first."""
    task = settings.task
    wanted: dict[Split, dict[str, SourceSettings]] = {
        "train": task.train if settings.trainer.steps else {},
        "eval": task.eval,
    }
    return [
        Source(split, name, source, f"task.{split} ({name})" if len(named) > 1 else f"task.{split}")
        for split, named in wanted.items()
        for name, source in named.items()
    ]


def splits_of(source: Source) -> list[str]:
    """In order of preference."""
    if source.settings.split:
        return [source.settings.split]
    return ["train"] if source.split == "train" else list(sources.EVAL_SPLITS)


def keys_of(source: Source, task: TaskSettings) -> Keys:
    """A source's own keys win over the task's."""
    own = source.settings
    return Keys(
        prompt=own.prompt_key or task.prompt_key,
        answer=own.answer_key or task.answer_key,
        context=None if task.context_keys is None else tuple(task.context_keys),
        image=task.image_key,
        templated=template_fields(task.prompt_template),
        encoding=own.encoding or task.encoding,
        choice_answers=own.choice_answers or task.choice_answers,
        decimal_comma=task.decimal_comma if own.decimal_comma is None else own.decimal_comma,
        worked_solutions=task.worked_solutions is not False,
        skip_unreadable=task.unreadable_answers == "skip",
        allowed=Allowed(task.max_image_pixels, task.fetch_image_urls),
    )


def overlap(train: list[TaskTable], held_out: TaskTable) -> int:
    """How many of the held-out prompts are also trained on."""
    return int(np.isin(held_out.prompt_digests, np.concatenate([table.prompt_digests for table in train])).sum())
