"""Reading each source of a run's tasks, with the checks that need its rewards."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlkit.config import registry
from rlkit.config.passed import PREFIX
from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Task
from rlkit.data import loading
from rlkit.data.extraction import gold_answer
from rlkit.data.loading import GENERATED, DataSource, keys_of, overlap
from rlkit.data.readers import sources
from rlkit.data.readers.memory_rows import as_rows, is_columns
from rlkit.data.schema import is_worked
from rlkit.data.table import TaskTable
from rlkit.rewards.auto import answer_column
from rlkit.rewards.scoring import Scorer
from rlkit.rollout.tasks import TaskSpecs

_COMMA_IN_A_NUMBER = re.compile(r"\d,\d")


def passed_sources(argument: str, data: Any, objects: dict[str, Any]) -> Any:
    """An argument of `rlkit.train` as the config's value. The rows that it names are added to `objects`.

    A path or a share stays as it is. A mapping holds either the columns of one table, or sources by name.
    """
    if isinstance(data, str | PathLike | float):
        return data
    if not isinstance(data, Mapping) or is_columns(data):
        objects[PREFIX + argument] = as_rows(data, argument)
        return PREFIX + argument
    if "train" in data and data.keys() & set(sources.EVAL_SPLITS):
        raise ConfigError(f"{argument} has the splits {', '.join(data)}. Pass one, as in {argument}=splits['train'].")
    return {name: {"path": passed_sources(f"{argument}[{name}]", own, objects)} for name, own in data.items()}


class SourceReader:
    def __init__(self, settings: Settings, tasks: TaskSpecs) -> None:
        self.task, self.max_eval_prompts, self.specs = settings.task, settings.eval.max_prompts, tasks.by_source
        self.replies = settings.rollout.group_size if settings.learns_from_data else 0  # that each row has
        self.sources = tasks.sources  # those that the run uses
        generators = registry.generator.build(self.task.generator, "task.generator", settings.limits)
        self.generator = generators[0] if generators else None
        for source in self.sources:
            path = source.settings.path
            if path == GENERATED and len(generators) != 1:
                raise ConfigError(f"{source.key} is '{GENERATED}', so task.generator must name one generator.")
            if path != GENERATED and not sources.exists(path):
                is_a_count = source.split == "eval" and re.fullmatch(r"[\d.]+%?", path)
                hint = " To hold out a tenth of task.train, set it to 0.1." if is_a_count else ""
                raise ConfigError(f"{source.key}: there is no file {path} (looked from {Path.cwd()}).{hint}")

    def load(self, source: DataSource, train: list[TaskTable], warn: Callable[[str], None]) -> TaskTable:
        """`train` are the tables that an evaluation set is compared with."""
        scorer = self.specs[source].scorer

        def note(text: str) -> None:
            warn(f"{source.key}: {text}")

        try:
            table = whole = self._read(source, train)
            for text in () if self.task.held_out and source.split == "eval" and train else table.notes:
                note(text)
            table = self._with_repeats_handled(self._own_share(source, table), note)
            table = self._with_usable_golds(table, scorer, note) if scorer else table
        except ConfigError as error:
            raise type(error)(f"{source.key}: {error}") from None
        if source.split == "eval" and train and (shared := overlap(train, table)):
            note(f"{shared:,} of {len(table):,} prompts overlap with the training data.")
        first = next(other for other in self.sources if self.specs[other].scorer is scorer)
        if scorer and self.replies:  # the training rows have no reward, and their labels are labels all the same
            trained = [own for own in self.sources if own.split == "train" and not self.task.held_out]
            scorer.read_golds(lambda: [*_golds(whole), *(gold for own in trained for gold in answer_column(own))])
        elif scorer and source.split == first.split:  # evaluation must not change how training is scored
            scorer.read_golds(lambda: _golds(table))
        if self.task.worked_solutions is None and _has_worked_solutions(table):
            note(
                "the answers look like worked solutions, and the rewards get them whole. To cut each to its final "
                "answer, set task.worked_solutions=true."
            )
        if source.split == "eval" and self.max_eval_prompts and len(table) > self.max_eval_prompts:
            # The same ones under every seed, and from all over a file that may be sorted.
            return table.select(np.sort(np.random.default_rng(0).permutation(len(table))[: self.max_eval_prompts]))
        return table

    def _read(self, source: DataSource, train: list[TaskTable]) -> TaskTable:
        scorer = self.specs[source].scorer
        keys = replace(keys_of(source), needs_answer=bool(scorer and scorer.needs_answers))
        keys = replace(keys, wants_answer=bool(scorer and scorer.wants_answers))
        if not (scorer and scorer.is_numeric):  # any other reward gets the answers as they were typed
            worked_solutions = bool(self.task.worked_solutions)
            keys = replace(keys, worked_solutions=worked_solutions, decimal_comma=bool(keys.decimal_comma))
        if self.replies:
            # A loss on bare answers would say nothing about a model that is trained to write more.
            bare = not (scorer and train) or any(own.from_answers for table in train for own in table.reply_columns)
            keys = replace(keys, replies=self.replies, needs_replies=not scorer, answers_are_replies=bare)
        if source.settings.path != GENERATED:
            return loading.read([source.settings.path], keys)
        assert self.generator
        tasks, name = list(self.generator(source.read_split)), f"{self.generator.name} [{source.read_split}]"
        if not tasks or not all(isinstance(task, Task) for task in tasks):
            raise ConfigError(f"the generator '{self.generator.name}' must return one or more rlkit.Task objects.")
        if keys.replies == 2 and keys.needs_replies:
            raise ConfigError("a generator gives no pairs. Name your own, as in task=custom task.train=pairs.jsonl.")
        is_replied = keys.replies == 1 and keys.answers_are_replies
        return TaskTable.of(tasks, name, needs_answer=keys.needs_answer, answers_are_replies=is_replied)

    def _own_share(self, source: DataSource, table: TaskTable) -> TaskTable:
        if not (share := self.task.held_out):
            return table
        is_own = loading.is_held_out(table, share) == (source.split == "eval")
        if not is_own.any():
            side, remedy = ("none", "Raise") if source.split == "eval" else ("all", "Lower")
            raise ConfigError(
                f"task.eval={share:g} holds out {side} of its {len(table):,} rows. {remedy} the share, or name a file."
            )
        return table.select(is_own)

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

    def _with_usable_golds(self, table: TaskTable, scorer: Scorer, note: Callable[[str], None]) -> TaskTable:
        bad = self._unusable_golds(table, scorer)
        if not bad.any():
            return table
        task = table[int(bad.argmax())]
        first = scorer.gold_problem(task)
        if self.task.unreadable_answers == "refuse" or bad.all():
            remedy = f"Check {'task.answer_key and ' if scorer.wants_answers else ''}task.rewards"
            if _COMMA_IN_A_NUMBER.search(task.answer) and scorer.is_numeric:
                remedy += ", set task.decimal_comma=true if the comma is a decimal mark"
            if not bad.all():
                remedy += ", or set task.unreadable_answers=skip"
            raise ConfigError(f"{first} ({bad.sum():,} of {len(table):,} rows are like it). {remedy}.")
        note(f"{bad.sum():,} of {len(table):,} rows were skipped for their answers. The first is {first}.")
        return table.select(~bad)

    def _unusable_golds(self, table: TaskTable, scorer: Scorer) -> NDArray[np.bool_]:
        """A built-in reward gives equal golds one verdict, unless the question tells a list from a decimal comma."""
        if scorer.checks_whole_rows:
            return np.array([bool(scorer.gold_problem(task)) for task in table], bool)
        digests, failed, doubtful = table.answer_digests, [], []
        for index in table.first_of_each_answer():
            if _COMMA_IN_A_NUMBER.search((task := table[index]).answer):
                doubtful.append(index)
            elif scorer.gold_problem(task):
                failed.append(index)
        bad = np.isin(digests, digests[failed])
        for index in np.flatnonzero(np.isin(digests, digests[doubtful])).tolist():
            bad[index] = bool(scorer.gold_problem(table[index]))
        return bad


def _golds(table: TaskTable) -> list[str]:
    tasks = (table[index] for index in table.first_of_each_answer())
    return [task.answer for task in tasks if not task.options]


def _has_worked_solutions(table: TaskTable) -> bool:
    answers = [task.answer for task in table[:20]]
    return all(is_worked(answer) and gold_answer(answer) != answer for answer in answers)
