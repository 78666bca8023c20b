"""What every reader yields, and the limits that they share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError

Row = dict[str, Any]
Note = Callable[[str], None]
MAX_ROW_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Rows:
    name: str  # of the file or data set
    unit: str  # what the numbers count: "line" or "row"
    numbered: Iterator[tuple[int, Row]]
    folder: Path  # from which its pictures' paths start


class RowError(Exception):
    """What is wrong with a row. The loader adds where it is."""


def too_large(place: str) -> ConfigError:
    return ConfigError(f"{place}: the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def canonical(column: str) -> str:
    """A column's name without the differences of case and spacing that people bring."""
    return "_".join(column.replace("\ufeff", "").replace("-", " ").lower().split())
