"""From cells under a header to rows, for delimited text and spreadsheets alike."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from rlkit.core.errors import ConfigError
from rlkit.data.columns import ANSWERS, COMPLETIONS, PAIR, PROMPTS, ReadOptions
from rlkit.data.readers.rows import Note, Numbered, canonical

HEADER_WITHIN = 50  # lines or rows
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum):?\s*", re.IGNORECASE)


def header_score(cells: list[str], keys: ReadOptions) -> tuple[int, bool]:
    """How many of the prompt and the answer a line names, and whether it has several cells. The header scores best."""
    names = set(map(canonical, cells))
    prompts = [canonical(keys.prompt_key)] if keys.prompt_key else chain(*PROMPTS)
    answers = [canonical(keys.answer_key)] if keys.answer_key else chain(*ANSWERS)
    if keys.replies:
        answers = [*answers, *chain(*COMPLETIONS), *PAIR, canonical(keys.completion_key or "completion")]
    roles = sum(1 for known in (prompts, answers) if names.intersection(known))
    return roles, sum(bool(cell.strip()) for cell in cells) > 1


def note_title(name: str, unit: str, above: list[str], note: Note) -> None:
    if title := next(filter(None, above), None):
        note(f"{name}: the header is on {unit} {len(above) + 1}. The text above it was skipped: {title[:60]!r}.")


def grid_rows(lines: Iterable[tuple[int, list[str]]], where: str, note: Note) -> Numbered:
    """The first of the numbered lines is the header. `where` goes before a number in messages."""
    header: list[str] = []
    width, last = 0, (0, [""])
    for number, cells in lines:
        if not header:
            header = _header(cells, f"{where} {number}")
            width = max(index for index, column in enumerate(header) if column) + 1
        elif len(cells) >= width and len(cells[0]) < 100 and list(map(canonical, cells[:width])) == header[:width]:
            note(f"{where} {number} repeats the header, and was skipped.")
        elif any(cell.strip() for cell in cells):
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise ConfigError(
                    f"{where} {number}: the row has {len(cells)} cells and the header has {width}. "
                    "A cell that holds the delimiter must be in quotes."
                )
            last = number, cells
            yield number, {column: cell for column, cell in zip(header, cells, strict=False) if column}
    words = [cell for cell in last[1] if any(map(str.isalpha, cell))]
    if len(words) == 1 and _TOTAL.fullmatch(words[0]):
        raise ConfigError(f"{where} {last[0]}: the last row holds totals, and is no question. Delete it.")


def _header(cells: list[str], place: str) -> list[str]:
    header = [canonical(cell) for cell in cells]
    if not any(header):
        raise ConfigError(f"{place}: the header names no column.")
    if twice := [column for column, count in Counter(header).items() if column and count > 1]:
        raise ConfigError(f"{place}: the header has '{twice[0]}' twice. Rename one.")
    return header
