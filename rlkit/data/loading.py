"""Reading a source into a table of tasks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from os import PathLike, fspath
from typing import Literal

from rlkit.core.errors import ConfigError
from rlkit.core.images import MAX_PIXELS
from rlkit.data.columns import ReadOptions
from rlkit.data.image_sources import ImageLimits
from rlkit.data.options import READINGS
from rlkit.data.readers.rows import RowError
from rlkit.data.readers.sources import source_rows
from rlkit.data.schema import Schema
from rlkit.data.table import TaskTable

Location = str | PathLike[str]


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
    workbook. What was passed over or inferred is in the result's `notes`.
    """
    if choice_answers not in (None, *READINGS):
        raise ConfigError(f"choice_answers must be one of {', '.join(READINGS)}, not {choice_answers!r}.")
    paths = [source] if isinstance(source, str | PathLike) else source
    context = [context_keys] if isinstance(context_keys, str) else context_keys
    keys = ReadOptions(
        prompt=prompt_key,
        answer=answer_key,
        context=None if context is None else tuple(context),
        image=image_key,
        encoding=encoding,
        choice_answers=choice_answers,
        decimal_comma=decimal_comma,
        worked_solutions=worked_solutions,
        allowed=ImageLimits(max_image_pixels, fetch_image_urls),
    )
    return read([fspath(path) for path in paths], [split], subset, keys)


def read(paths: list[str], splits: list[str], subset: str | None, keys: ReadOptions) -> TaskTable:
    table = TaskTable()
    for path in paths:
        for rows in source_rows(path, splits, subset, keys, table.notes.append):
            table.add(rows, keys)
    if not table:
        raise ConfigError(" ".join(table.notes[-1:]) or f"{', '.join(paths)} has no rows.")
    if keys.image and not table.most_images:
        raise ConfigError(f"no row of {', '.join(paths)} has an image in '{keys.image}', which task.image_key names.")
    return table


def first_golds(path: str, splits: list[str], subset: str | None, keys: ReadOptions, most: int) -> list[str | None]:
    """The golds of each file's first rows, with None for a row that has options. What is wrong is left to `read`."""
    golds: list[str | None] = []
    for rows in source_rows(path, splits, subset, keys, lambda note: None):
        layout = None
        for _, row in islice(rows.numbered, most):
            with suppress(RowError):
                layout = layout or Schema.detect(row, replace(keys, worked_solutions=True), arrow=rows.arrow)
                parts = layout.parts(row)
                golds.append(None if parts.options else parts.answer)
    return golds
