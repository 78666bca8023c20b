"""The rows of an Excel workbook. Each cell becomes the text that its author typed."""

import datetime
import re
import warnings
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

from rlkit.core.errors import ConfigError, suggest
from rlkit.data.answers import PartialDate, plain_digits
from rlkit.data.columns import ReadOptions
from rlkit.data.readers.grid import HEADER_WITHIN, grid_rows, header_score, note_title
from rlkit.data.readers.rows import Note, Numbered

_MERGED = re.compile(r'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_LITERALS = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].')  # the parts of a number format that are not about the value


def workbook_rows(file: Any, name: str, keys: ReadOptions, note: Note, *, optional: bool) -> tuple[Numbered, str]:
    """One sheet's rows, and its name. An `optional` workbook, found in a folder, has none unless it holds data."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except Exception as error:  # openpyxl raises its own, and those of the zip and XML parsers
        raise ConfigError(f"{name} cannot be read as an Excel workbook ({error}). Save it as .xlsx or CSV.") from None
    if optional and not _data_sheets(workbook, keys):
        return iter(()), name
    sheet = _choose_sheet(workbook, name, keys)
    name = f"{name} [{sheet.title}]" if len(workbook.sheetnames) > 1 else name
    return _sheet_rows(sheet, name, keys, note), name


def _data_sheets(workbook: Any, keys: ReadOptions) -> dict[str, Any]:
    """By title, the visible sheets whose headers name the most roles. Notes beside the data name none."""
    visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    roles = {sheet: max((header_score(cells, keys)[0] for cells in _head(sheet)), default=0) for sheet in visible}
    return {sheet.title: sheet for sheet in visible if roles[sheet] == max(roles.values()) > 0}


def _choose_sheet(workbook: Any, name: str, keys: ReadOptions) -> Any:
    if keys.subset is not None:
        if keys.subset not in workbook.sheetnames:
            raise ConfigError(f"{name} has no sheet '{keys.subset}'. {suggest(keys.subset, workbook.sheetnames)}")
        return workbook[keys.subset]
    sheets = _data_sheets(workbook, keys)
    if len(sheets) < 2:
        return next(iter(sheets.values()), workbook.worksheets[0])
    by_split = {title.strip().lower().removesuffix("ing"): sheet for title, sheet in sheets.items()}
    if named := [by_split[split] for split in keys.splits if split in by_split]:
        return named[0]
    raise ConfigError(
        f"{name} has data in the sheets {', '.join(map(repr, sheets))}. Name one as the source's `subset`, "
        "as in task.train.subset=NAME."
    )


def _sheet_rows(sheet: Any, name: str, keys: ReadOptions, note: Note) -> Numbered:
    head = _head(sheet)
    if not any(map(any, head)):
        return iter(())
    filled = [index for index, cells in enumerate(head) if any(cells)]
    start = max(filled, key=lambda index: header_score(head[index], keys))
    note_title(name, "row", [" ".join(cells).strip() for cells in head[:start]], note)
    width = len(head[start])  # a cell beyond the header is a remark in the margin
    return grid_rows(islice(_unmerged(sheet, width), start, None), f"{name}, row", note)


def _unmerged(sheet: Any, width: int) -> Iterator[tuple[int, list[str]]]:
    """Numbered lines, in which a cell that is merged over several rows stands in each of them."""
    from openpyxl.utils import column_index_from_string

    merges = _MERGED.findall(sheet._get_source().read().decode(errors="replace"))  # a read-only sheet does not say
    last_rows = {(column_index_from_string(letters) - 1, int(top)): int(bottom) for letters, top, bottom in merges}
    held: dict[int, tuple[str, int]] = {}  # by column, the text and its last row
    for number, found in enumerate(_lines(sheet), 1):
        cells = (found + [""] * width)[:width]
        held |= {i: (cell, last_rows[i, number]) for i, cell in enumerate(cells) if (i, number) in last_rows}
        yield number, [held[i][0] if i in held and number <= held[i][1] else cell for i, cell in enumerate(cells)]


def _head(sheet: Any) -> list[list[str]]:
    return list(islice(_lines(sheet), HEADER_WITHIN))


def _lines(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs write a wrong size, and rows beyond it would be lost
    for row in sheet.iter_rows():
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    shown = _LITERALS.sub("", cell.number_format).partition(";")[0].lower()
    return _number(value, shown) if isinstance(value, int | float) else _moment(value, shown)


def _number(value: float, shown: str) -> str:
    """With the 15 digits that Excel keeps, so that a formula's 0.1 + 0.2 is 0.3."""
    if "%" in shown:
        return plain_digits(f"{value * 100:.15g}") + "%"
    if "/" in shown and abs((fraction := Fraction(value).limit_denominator(1000)) - value) < 1e-12:
        return str(fraction)
    digits = str(value) if isinstance(value, int) else plain_digits(f"{value:.15g}")
    return digits.zfill(len(shown)) if set(shown) == {"0"} else digits


def _moment(value: Any, shown: str) -> str:
    if isinstance(value, datetime.datetime):
        text = value.isoformat(" ").removesuffix(" 00:00:00")
        return text if "y" in shown and "d" in shown else PartialDate(text)
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    if not isinstance(value, datetime.timedelta):
        return str(value)
    minutes, seconds = divmod(round(value.total_seconds()), 60)
    return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if seconds else "")
