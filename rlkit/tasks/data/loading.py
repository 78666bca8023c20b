"""Reading a source into a table of tasks."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import Literal

from rlkit.core.errors import ConfigError
from rlkit.core.images import MAX_PIXELS
from rlkit.tasks.data.layout import Keys
from rlkit.tasks.data.pictures import Allowed
from rlkit.tasks.data.sources import source_rows
from rlkit.tasks.data.table import TaskTable

Location = str | PathLike[str]


def load_tasks(
    source: Location | Sequence[Location],
    *,
    prompt_key: str | None = None,
    answer_key: str | None = None,
    image_key: str | Literal[False] | None = None,
    max_image_pixels: int = MAX_PIXELS,
    fetch_image_urls: bool = False,
    split: str = "train",
    subset: str | None = None,
) -> TaskTable:
    """The tasks of a file, folder, glob or hub data set, or of a list of those, as a sequence of `Task`.

    The columns are detected unless they are named; a dotted name reaches into a nested column. `split` and `subset`
    choose within a folder or data set. What was passed over or guessed is in the result's `notes`.
    """
    paths = [source] if isinstance(source, str | PathLike) else source
    keys = Keys(prompt_key, answer_key, image=image_key, allowed=Allowed(max_image_pixels, fetch_image_urls))
    return read([fspath(path) for path in paths], [split], subset, keys)


def read(paths: list[str], splits: list[str], subset: str | None, keys: Keys) -> TaskTable:
    table = TaskTable()
    for path in paths:
        for rows in source_rows(path, splits, subset, keys, table.notes.append):
            before = len(table)
            table.add(rows, keys)
            if len(table) == before:
                table.notes.append(f"{rows.name} has no rows.")
    if not table:
        raise ConfigError(f"{', '.join(paths)} has no rows.")
    if keys.image and not table.most_images:
        raise ConfigError(f"no row of {', '.join(paths)} has a picture in '{keys.image}', which task.image_key names.")
    return table
