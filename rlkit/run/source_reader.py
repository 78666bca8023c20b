"""Reading each source of a run's tasks, with the checks that need its rewards."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlkit.config import registry
from rlkit.config.components import Component
from rlkit.config.settings import Settings, TaskSettings
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Task
from rlkit.data import loading
from rlkit.data.loading import GENERATED, DataSource, keys_of, sources_of
from rlkit.data.readers import sources
from rlkit.data.table import TaskTable
from rlkit.rewards.scoring import Scorer

_COMMA_IN_A_NUMBER = re.compile(r"\d,\d")


@dataclass(frozen=True)
class SourceReader:
    sources: list[DataSource]  # those that the run uses
    generator: Component | None
    task: TaskSettings
    scorer: Scorer

    @classmethod
    def build(cls, settings: Settings, scorer: Scorer) -> "SourceReader":
        task, used = settings.task, sources_of(settings)
        generators = registry.generator.build(task.generator, "task.generator", settings.limits)
        for source in used:
            path = source.settings.path
            if path == GENERATED and len(generators) != 1:
                raise ConfigError(f"{source.key} is '{GENERATED}', so task.generator must name one generator.")
            if path != GENERATED and not sources.exists(path):
                raise ConfigError(f"{source.key}: there is no file {path} (looked from {Path.cwd()}).")
        return cls(used, generators[0] if generators else None, task, scorer)

    def describe(self, source: DataSource) -> str:
        return str(self.generator) if source.settings.path == GENERATED else source.settings.path

    def load(self, source: DataSource, warn: Callable[[str], None]) -> TaskTable:
        def note(text: str) -> None:
            warn(f"{source.key}: {text}")

        try:
            table = self._read(source)
            for text in table.notes:
                note(text)
            return self._with_usable_golds(self._with_repeats_handled(table, note), note)
        except ConfigError as error:
            raise type(error)(f"{source.key}: {error}") from None

    def _read(self, source: DataSource) -> TaskTable:
        if source.settings.path != GENERATED:
            keys = keys_of(source, self.task)
            keys = replace(keys, needs_answer=self.scorer.needs_answers)
            if not self.scorer.is_numeric:  # any other reward gets the answers as they were typed
                keys = replace(
                    keys, worked_solutions=bool(self.task.worked_solutions), decimal_comma=bool(keys.decimal_comma)
                )
            return loading.read([source.settings.path], keys)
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
