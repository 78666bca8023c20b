"""What every reader yields, and the limits that they share."""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError

Row = dict[str, Any]
Numbered = Iterator[tuple[int, Row]]
Note = Callable[[str], None]
MAX_ROW_CHARACTERS = 4_000_000
MAX_DEPTH = 100  # of lists and objects within each other


@dataclass(frozen=True)
class Rows:
    name: str  # of the file, sheet or data set
    unit: str  # what the numbers count: "line" or "row"
    numbered: Numbered
    folder: Path  # from which its images' paths start
    semicolons: bool = False  # separate its cells, as they do where the comma is the decimal mark
    arrow: bool = False  # so a float may be a widened float32
    image_folders: tuple[Path, ...] | None = None  # for a stranger's data, the only ones that it may read from

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


class RowError(Exception):
    """What is wrong with a row. The loader adds where it is."""


def too_large(place: str) -> ConfigError:
    return ConfigError(f"{place}: the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def canonical(column: str) -> str:
    """A column's name without the differences of case and spacing that people bring."""
    return "_".join(column.replace("\ufeff", "").replace("-", " ").lower().split())


def embedded(cell: Any) -> Any:
    """The list or object that a text cell holds, as JSON or as Python writes it. Any other cell comes back as it is."""
    text = cell.strip() if isinstance(cell, str) else ""
    if text[:1] + text[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return cell if is_too_deep(value := parse(text)) else value
    return cell
