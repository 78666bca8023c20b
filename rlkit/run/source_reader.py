"""Reading each source of a run's tasks, with the checks that need its rewards."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlkit.config import registry
from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Task
from rlkit.data import loading
from rlkit.data.extraction import gold_answer
from rlkit.data.loading import GENERATED, DataSource, keys_of, overlap, sources_of
from rlkit.data.readers import sources
from rlkit.data.schema import is_worked
from rlkit.data.table import TaskTable
from rlkit.rewards.scoring import Scorer

_COMMA_IN_A_NUMBER = re.compile(r"\d,\d")


class SourceReader:
    def __init__(self, settings: Settings, scorer: Scorer) -> None:
        self.task, self.max_eval_prompts, self.scorer = settings.task, settings.eval.max_prompts, scorer
        self.sources = sources_of(settings)  # those that the run uses
        generators = registry.generator.build(self.task.generator, "task.generator", settings.limits)
        self.generator = generators[0] if generators else None
        for source in self.sources:
            path = source.settings.path
            if path == GENERATED and len(generators) != 1:
                raise ConfigError(f"{source.key} is '{GENERATED}', so task.generator must name one generator.")
            if path != GENERATED and not sources.exists(path):
                raise ConfigError(f"{source.key}: there is no file {path} (looked from {Path.cwd()}).")

    def load(self, source: DataSource, train: list[TaskTable], warn: Callable[[str], None]) -> TaskTable:
        """`train` are the tables that an evaluation set is compared with."""

        def note(text: str) -> None:
            warn(f"{source.key}: {text}")

        try:
            table = self._read(source)
            for text in table.notes:
                note(text)
            table = self._with_usable_golds(self._with_repeats_handled(table, note), note)
        except ConfigError as error:
            raise type(error)(f"{source.key}: {error}") from None
        if source.split == "eval" and train and (shared := overlap(train, table)):
            note(f"{shared:,} of {len(table):,} prompts overlap with the training data.")
        if source.split == self.sources[0].split:  # evaluation must not change how training is scored
            self.scorer.read_golds(lambda: _golds(table))
        if self.task.worked_solutions is None and _has_worked_solutions(table):
            note(
                "the answers look like worked solutions, and the rewards get them whole. To cut each to its final "
                "answer, set task.worked_solutions=true."
            )
        if source.split == "eval" and self.max_eval_prompts and len(table) > self.max_eval_prompts:
            # The same ones under every seed, and from all over a file that may be sorted.
            return table.select(np.sort(np.random.default_rng(0).permutation(len(table))[: self.max_eval_prompts]))
        return table

    def _read(self, source: DataSource) -> TaskTable:
        if source.settings.path != GENERATED:
            keys = replace(keys_of(source, self.task), needs_answer=self.scorer.needs_answers)
            if not self.scorer.is_numeric:  # any other reward gets the answers as they were typed
                worked_solutions = bool(self.task.worked_solutions)
                keys = replace(keys, worked_solutions=worked_solutions, decimal_comma=bool(keys.decimal_comma))
            return loading.read([source.settings.path], keys)
        assert self.generator
        tasks = list(self.generator(source.split))
        if not tasks or not all(isinstance(task, Task) for task in tasks):
            raise ConfigError(f"the generator '{self.generator.name}' must return one or more rlkit.Task objects.")
        return TaskTable.of(tasks, f"{self.generator.name} [{source.split}]", needs_answer=self.scorer.needs_answers)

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


def _golds(table: TaskTable) -> list[str]:
    tasks = (table[index] for index in table.first_of_each_answer())
    return [task.answer for task in tasks if not task.options]


def _has_worked_solutions(table: TaskTable) -> bool:
    answers = [task.answer for task in table[:20]]
    return all(is_worked(answer) and gold_answer(answer) != answer for answer in answers)
