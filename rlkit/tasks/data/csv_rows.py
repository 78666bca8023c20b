"""Delimited rows. Every cell stays text, so `025` and `1/2` are as typed."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from rlkit.core.errors import ConfigError
from rlkit.tasks.data.rows import MAX_ROW_CHARACTERS, Note, Row, canonical, too_large
from rlkit.tasks.data.text import bounded_lines

DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
HEADER_WITHIN = 50  # lines


def csv_rows(file: IO[str], name: str, roles_in: Callable[[list[str]], int], note: Note) -> Iterator[tuple[int, Row]]:
    """`roles_in` counts how many of the prompt and the answer some cells name. That is how the header is found."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = bounded_lines(file, name)
    head = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, roles_in)
    if title := [line for line in head[:start] if line.strip(f' \n"{delimiter}')]:
        note(f"{name}: the header is on line {start + 1}. What is above it was passed over: {title[0].strip()[:60]!r}.")
    # "prompt, answer" has a space after each delimiter. Otherwise a leading space belongs to the cell.
    spaced = all(cell.startswith(" ") for cell in head[start].split(delimiter)[1:])
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(head[start:]) else csv.QUOTE_MINIMAL
    rest = chain(head[start:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, quoting=quoting, strict=True)
    header: list[str] = []
    number, commas_are_decimal = start + 1, delimiter == ";"
    try:
        for cells in reader:
            place, line, number = f"{name}, line {number}", number, start + reader.line_num + 1
            if not header:
                header = _header(cells, place)
            elif len(cells) == len(header) and len(cells[0]) < 100 and list(map(canonical, cells)) == header:
                note(f"{place} repeats the header, and was passed over.")
            elif any(cell.strip() for cell in cells):
                if number - line > 2 and any(_holds_rows(cell, delimiter, len(header)) for cell in cells):
                    note(f"{place}: a quoted cell runs to line {number - 1} and seems to hold rows. Is a quote astray?")
                if commas_are_decimal and (cell := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
                    note(f"{place}: '{cell}' stays as typed, so as an answer it is a list. A decimal needs a point.")
                    commas_are_decimal = False  # once is enough
                yield line, _row(header, cells, place)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name}, line {number}") from None
        raise ConfigError(
            f'{name}, line {number}: the quotes do not balance ({error}). Inside a quoted cell, " is written "".'
        ) from None


def _find_header(head: list[str], roles_in: Callable[[list[str]], int]) -> tuple[int, str]:
    """The first line that names the most roles, with the delimiter that shows it. Failing that, the first wide one."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, delimiter = candidate
        cells = head[index][:10_000].replace('"', "").split(delimiter)
        width = sum(bool(cell.strip()) for cell in cells)
        return roles_in([canonical(cell) for cell in cells]), width > 1, -index, width

    filled = [index for index, line in enumerate(head) if line.strip()]
    best = max(((index, delimiter) for index in filled for delimiter in DELIMITERS), key=merit)
    # With one column, take a line whole, where a comma in it is then no delimiter.
    return best if best[1] in head[best[0]] else (best[0], "\x1f")


def _quotes_are_text(lines: list[str]) -> bool:
    """Many tab-separated files quote nothing: every line is a whole row, and some would not parse as quoted."""
    filled = [line for line in lines if line.strip()]
    if len({line.count("\t") for line in filled}) > 1:
        return False
    try:
        return len(list(csv.reader(filled, delimiter="\t", strict=True))) < len(filled)
    except csv.Error:
        return True


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    whole_lines = cell.split("\n")[:-1]
    return len(whole_lines) > 1 and all(line.count(delimiter) == width - 1 for line in whole_lines)


def _header(cells: list[str], place: str) -> list[str]:
    header = [canonical(cell) for cell in cells]
    if not any(header):
        raise ConfigError(f"{place}: the header names no column.")
    if twice := [column for column, count in Counter(header).items() if column and count > 1]:
        raise ConfigError(f"{place}: the header has '{twice[0]}' twice. Rename one.")
    return header


def _row(header: list[str], cells: list[str], place: str) -> Row:
    named = max(index for index, column in enumerate(header) if column) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise ConfigError(
            f"{place}: the row has {len(cells)} cells and the header has {named}. "
            "A cell that holds the delimiter must be in quotes."
        )
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}


def embedded_list(cell: str) -> Any:
    """The list that a cell holds as JSON or as Python writes it, or else the cell."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell
