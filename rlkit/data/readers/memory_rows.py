"""Rows that a Python caller holds: a `datasets.Dataset`, a data frame, an Arrow table, or dicts."""

import io
import sys
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError
from rlkit.data.readers.rows import MAX_DEPTH, Numbered, Row, Rows

BATCH_ROWS = 256


def is_columns(data: Mapping[str, Any]) -> bool:
    """Whether it has a list of cells for each column. The other kind of mapping has rows for each source."""
    firsts = [next(iter(cells)) for cells in data.values() if _is_a_column(cells) and len(cells)]
    return len(firsts) == len(data) and not all(isinstance(cell, Mapping) for cell in firsts)


def _is_a_column(cells: Any) -> bool:
    return isinstance(cells, list | tuple) or getattr(cells, "ndim", None) == 1


def as_rows(data: Any, argument: str) -> Any:
    """In a form that can be read more than once."""
    if isinstance(data, Mapping):
        if len({len(cells) for cells in data.values()}) > 1:
            raise ConfigError(f"{argument}: its columns differ in length.")
        return [dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True)]
    if isinstance(data, Iterator):
        return list(data)
    if not isinstance(data, Sized):
        raise ConfigError(
            f"{argument} must be a datasets.Dataset, a data frame or a list of dicts, not a {type(data).__name__}. "
            "Of a stream, pass list(stream.take(N))."
        )
    return data


def memory_rows(data: Any, name: str) -> Rows:
    is_arrow = hasattr(data, "with_format") or hasattr(data, "to_batches")
    return Rows(name, "row", _numbered(data, name), Path.cwd(), arrow=is_arrow or hasattr(data, "columns"))


def _numbered(data: Any, name: str) -> Numbered:
    for number, row in enumerate(_each(data), 1):
        if not isinstance(row, Mapping):
            raise ConfigError(f'{name}, row {number}: a row is a dict such as {{"prompt": ...}}, not {row!r:.60}.')
        try:
            yield number, {str(key): _plain(cell, MAX_DEPTH) for key, cell in row.items()}
        except ConfigError as error:
            raise ConfigError(f"{name}, row {number}: {error}") from None


def _each(data: Any) -> Iterator[Row]:
    if hasattr(data, "with_format") and data.format["type"] == "custom":  # a data set with a transform
        return iter(data)
    if hasattr(data, "with_format"):  # datasets, whose images then stay as they are stored
        batches = data.with_format("arrow").iter(BATCH_ROWS)
    elif hasattr(data, "to_batches"):  # Arrow
        batches = data.to_batches(BATCH_ROWS)
    elif hasattr(data, "iter_rows"):  # polars
        return data.iter_rows(named=True)
    elif hasattr(data, "itertuples"):  # pandas
        return (dict(zip(data.columns, cells, strict=True)) for cells in data.itertuples(index=False, name=None))
    else:
        return iter(data)
    return (row for batch in batches for row in batch.to_pylist())


def _plain(cell: Any, depth: int) -> Any:
    """As a file would hold it. It is a copy, so the caller's rows are never changed."""
    if not depth:
        raise ConfigError(f"it is nested more than {MAX_DEPTH} levels deep.")
    if (pandas := sys.modules.get("pandas")) and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if (pil := sys.modules.get("PIL.Image")) and isinstance(cell, pil.Image):
        (cell if cell.mode in ("RGB", "RGBA", "L", "LA", "P") else cell.convert("RGB")).save(
            file := io.BytesIO(), "PNG"
        )
        return {"bytes": file.getvalue()}
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, Mapping):
        return {key: _plain(item, depth - 1) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [_plain(item, depth - 1) for item in cell]
    return str(cell) if isinstance(cell, Path) else cell
