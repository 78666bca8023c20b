"""Where tasks come from, in a run or for `load_tasks`, and reading each source into a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from os import PathLike, fspath
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rlkit.config.settings import Settings, SourceSettings, TaskSettings
from rlkit.core.errors import ConfigError
from rlkit.core.images import MAX_PIXELS
from rlkit.data.columns import ReadOptions
from rlkit.data.options import READINGS
from rlkit.data.readers.sources import EVAL_SPLITS, source_rows
from rlkit.data.table import TaskTable
from rlkit.data.templating.prompt_template import template_fields

Location = str | PathLike[str]
Split = Literal["train", "eval"]
GENERATED = "generated"


@dataclass(frozen=True)
class DataSource:
    split: Split
    name: str
    key: str = field(compare=False)  # its place in the config
    settings: SourceSettings = field(compare=False)
    task: TaskSettings = field(compare=False)  # with the source's own keys in place of the task's

    @property
    def read_split(self) -> Split:
        """What is held out comes from the training data."""
        return "train" if self.task.held_out else self.split


def sources_of(settings: Settings) -> list[DataSource]:
    """Those that the run uses, training's first."""
    task = settings.task
    wanted: dict[Split, dict[str, SourceSettings]] = {
        "train": task.train if settings.trainer.steps else {},
        "eval": task.eval,
    }
    return [
        DataSource(split, name, f"task.{split} ({name})" if len(named) > 1 else f"task.{split}", own, task.of(own))
        for split, named in wanted.items()
        for name, own in named.items()
    ]


def keys_of(source: DataSource) -> ReadOptions:
    """A source's own keys win over the task's."""
    names, task = {each.name for each in fields(ReadOptions)}, source.task
    own = {key: value for key, value in source.settings if key in names and value not in (None, "")}
    given = task.model_dump(include=names) | own
    given["worked_solutions"] = task.worked_solutions is not False
    usual_splits = ("train",) if source.read_split == "train" else EVAL_SPLITS
    return ReadOptions(
        splits=(source.settings.split,) if source.settings.split else usual_splits,
        templated=template_fields(task.prompt_template),
        skip_unreadable=task.unreadable_answers == "skip",
        **given,
    )


def is_held_out(table: TaskTable, share: float) -> NDArray[np.bool_]:
    """By a hash of the prompt alone, so no order, seed or other row matters, and equal prompts fall on one side."""
    return table.prompt_digests.view(np.uint64) / 2.0**64 < share


def load_tasks(
    source: Location | Sequence[Location],
    *,
    prompt_key: str | None = None,
    answer_key: str | None = None,
    context_keys: Sequence[str] | None = None,
    image_key: str | Literal[False] | None = None,
    encoding: str | None = None,
    choice_answers: Literal["text", "letter", "index0", "index1"] | None = None,
    decimal_comma: bool | None = None,
    worked_solutions: bool = True,
    max_image_pixels: int = MAX_PIXELS,
    fetch_image_urls: bool = False,
    split: str = "train",
    subset: str | None = None,
) -> TaskTable:
    """The tasks of a file, folder, glob or hub data set, or of a list of those, as a sequence of `Task`.

    The keywords are the `task` keys of the same names. `split` and `subset` choose within a folder, data set or
    workbook. What was skipped or inferred is in the result's `notes`.
    """
    if choice_answers not in (None, *READINGS):
        raise ConfigError(f"choice_answers must be one of {', '.join(READINGS)}, not {choice_answers!r}.")
    paths = [source] if isinstance(source, str | PathLike) else source
    keys = ReadOptions(
        splits=(split,),
        subset=subset,
        prompt_key=prompt_key,
        answer_key=answer_key,
        context_keys=[context_keys] if isinstance(context_keys, str) else context_keys,
        image_key=image_key,
        encoding=encoding,
        choice_answers=choice_answers,
        decimal_comma=decimal_comma,
        worked_solutions=worked_solutions,
        max_image_pixels=max_image_pixels,
        fetch_image_urls=fetch_image_urls,
    )
    return read([fspath(path) for path in paths], keys)


def read(paths: list[str], keys: ReadOptions) -> TaskTable:
    table = TaskTable()
    for path in paths:
        for rows in source_rows(path, keys, table.notes.append):
            table.add(rows, keys)
    if not table:
        raise ConfigError(" ".join(table.notes[-1:]) or f"{', '.join(paths)} has no rows.")
    if keys.image_key and not table.most_images:
        raise ConfigError(f"task.image_key: no row of {', '.join(paths)} has an image in '{keys.image_key}'.")
    return table


def overlap(train: list[TaskTable], held_out: TaskTable) -> int:
    """How many of the held-out prompts are also trained on."""
    return int(np.isin(held_out.prompt_digests, np.concatenate([table.prompt_digests for table in train])).sum())
