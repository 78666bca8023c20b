"""Where a run's training and evaluation tasks come from."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlkit.config.settings import Settings, SourceSettings, TaskSettings
from rlkit.data.columns import ReadOptions
from rlkit.data.image_sources import ImageLimits
from rlkit.data.readers import sources
from rlkit.data.table import TaskTable
from rlkit.data.templating.prompt_template import template_fields

Split = Literal["train", "eval"]
GENERATED = "generated"


@dataclass(frozen=True)
class DataSource:
    split: Split
    name: str
    settings: SourceSettings
    key: str  # its place in the config


def sources_of(settings: Settings) -> list[DataSource]:
    """Those that the run uses, training's first."""
    task = settings.task
    wanted: dict[Split, dict[str, SourceSettings]] = {
        "train": task.train if settings.trainer.steps else {},
        "eval": task.eval,
    }
    return [
        DataSource(split, name, source, f"task.{split} ({name})" if len(named) > 1 else f"task.{split}")
        for split, named in wanted.items()
        for name, source in named.items()
    ]


def splits_of(source: DataSource) -> list[str]:
    """In order of preference."""
    if source.settings.split:
        return [source.settings.split]
    return ["train"] if source.split == "train" else list(sources.EVAL_SPLITS)


def keys_of(source: DataSource, task: TaskSettings) -> ReadOptions:
    """A source's own keys win over the task's."""
    own = source.settings
    return ReadOptions(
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
        allowed=ImageLimits(task.max_image_pixels, task.fetch_image_urls),
    )


def overlap(train: list[TaskTable], held_out: TaskTable) -> int:
    """How many of the held-out prompts are also trained on."""
    return int(np.isin(held_out.prompt_digests, np.concatenate([table.prompt_digests for table in train])).sum())
