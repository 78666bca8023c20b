"""Delimited rows. Every cell stays text, so `025` and `1/2` are as typed."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from rlkit.core.errors import ConfigError
from rlkit.data.columns import ReadOptions
from rlkit.data.readers.grid import HEADER_WITHIN, grid_rows, header_score, note_title
from rlkit.data.readers.rows import MAX_ROW_CHARACTERS, Note, Numbered, too_large

DELIMITERS = ",;\t|"


def csv_rows(file: IO[str], name: str, keys: ReadOptions, note: Note) -> tuple[Numbered, str]:
    """The rows, and the delimiter that the header shows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _bounded_lines(file, name)
    head = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return iter(()), ""
    start, delimiter = _find_header(head, keys)
    note_title(name, "line", [line.strip(f' \n"{delimiter}') for line in head[:start]], note)
    # "prompt, answer" has a space after each delimiter. Otherwise a leading space belongs to the cell.
    spaced = all(cell.startswith(" ") for cell in head[start].split(delimiter)[1:])
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(head[start:]) else csv.QUOTE_MINIMAL
    rest = chain(head[start:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, quoting=quoting, strict=True)
    return grid_rows(_cells(reader, start, f"{name}, line", note), f"{name}, line", note), delimiter


def _bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield line


def _cells(reader: Any, skipped: int, where: str, note: Note) -> Iterator[tuple[int, list[str]]]:
    line = skipped + 1
    try:
        for cells in reader:
            last = skipped + reader.line_num
            if last - line > 1 and any(_holds_rows(cell, reader.dialect.delimiter, len(cells)) for cell in cells):
                note(f"{where} {line}: a quoted cell runs to line {last} and seems to hold rows. Check its quotes.")
            yield line, cells
            line = last + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{where} {line}") from None
        remedy = 'Inside a quoted cell, " is written "".'
        raise ConfigError(f"{where} {line}: the quotes do not balance ({error}). {remedy}") from None


def _find_header(head: list[str], keys: ReadOptions) -> tuple[int, str]:
    """Its index, and the delimiter that shows it."""

    def score(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, delimiter = candidate
        cells = head[index][:10_000].replace('"', "").split(delimiter)
        return *header_score(cells, keys), -index, sum(bool(cell.strip()) for cell in cells)

    filled = [index for index, line in enumerate(head) if line.strip()]
    best = max(((index, delimiter) for index in filled for delimiter in DELIMITERS), key=score)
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
