import datetime
import io
import re
import zipfile

import openpyxl
import pytest

import rlkit
from tests.support.files import delimited, pairs

HEADER = ["Question", "Answer"]


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, shown = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(row, column, value)
                written.number_format = shown or written.number_format
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        (72, "72"),
        (72.0, "72"),
        (0.1 + 0.2, "0.3"),
        (1e-7, "0.0000001"),
        ("025", "025"),
        ((25, "000"), "025"),
        ((1234.5, "#,##0.00"), "1234.5"),
        ((0.07, "0%"), "7%"),
        ((7, '0"%"'), "7"),
        ((1 / 3, "# ?/?"), "1/3"),
        ((datetime.date(2024, 3, 5), "dd/mm/yyyy"), "2024-03-05"),
        ((datetime.time(2, 30), "h:mm"), "2:30"),
        (True, "TRUE"),
    ],
)
def test_a_cell_reads_as_it_was_typed(saved, cell, answer):
    assert pairs(saved("a.xlsx", workbook(data=[HEADER, ["Café?", cell]]))) == [("Café?", answer)]


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ((datetime.date(2024, 1, 2), "d-mmm"), "is the date 2024-01-02. Excel turns 1/2 into a date"),
        ("#DIV/0!", "holds the spreadsheet error"),
        ("=1+1", "is empty"),  # no program has worked it out
    ],
)
def test_a_cell_that_the_spreadsheet_spoilt_is_refused(saved, cell, problem):
    with pytest.raises(rlkit.ConfigError, match=f"a.xlsx, row 3: 'answer' {problem}"):
        rlkit.load_tasks(saved("a.xlsx", workbook(data=[HEADER, ["a", 1], ["b", cell]])))


def test_the_table_is_found_below_a_title_and_behind_a_sheet_of_notes(saved):
    table = [["My sums"], [], [None, *HEADER], [None, "a", 1, None, "check this"], [], [None, "b", 2]]
    tasks = rlkit.load_tasks(saved("a.XLSX", workbook(notes=[["Read", "me"]], data=table)))
    assert [(task.answer, task.place[-15:]) for task in tasks] == [("1", "X [data], row 4"), ("2", "X [data], row 6")]


def test_of_several_sheets_the_split_or_the_subset_is_read(saved):
    path = saved("a.xlsx", workbook(Test=[HEADER, ["b", 2]], Training=[HEADER, ["a", 1]]))
    assert (pairs(path), pairs(path, split="test")) == ([("a", "1")], [("b", "2")])
    path = saved("b.xlsx", workbook(easy=[HEADER, ["a", 1]], hard=[HEADER, ["b", 2]]))
    with pytest.raises(rlkit.ConfigError, match=r"sheets 'easy', 'hard'.*subset"):
        rlkit.load_tasks(path)
    assert pairs(path, subset="hard") == [("b", "2")]


def test_a_cell_that_is_merged_over_rows_is_in_each_of_them(saved):
    rows = [["Quiz"], ["Context", *HEADER], ["Ann ran.", "Who?", 1], [None, "How?", 2], [None, "1+2?", 3]]
    book = openpyxl.load_workbook(io.BytesIO(workbook(data=rows)))
    for cells in ("A1:C1", "A3:A4"):
        book.active.merge_cells(cells)
    book.save(path := saved("a.xlsx", b""))
    questions = [task.messages[0]["content"] for task in rlkit.load_tasks(path)]
    assert questions == ["Ann ran.\n\nWho?", "Ann ran.\n\nHow?", "1+2?"]


def test_rows_beyond_a_wrongly_stated_size_are_read(saved):
    source, data = zipfile.ZipFile(io.BytesIO(workbook(data=[HEADER, ["a", 1], ["b", 2]]))), io.BytesIO()
    with zipfile.ZipFile(data, "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb'<dimension ref="A1:B3"', b'<dimension ref="A1:B2"', source.read(name)))
    assert pairs(saved("a.xlsx", data.getvalue())) == [("a", "1"), ("b", "2")]


def test_in_a_folder_a_workbook_is_read_unless_it_is_notes_or_has_been_exported(saved, tmp_path):
    saved("d/a.xlsx", workbook(data=[HEADER, ["a", 1]])), saved("d/a.csv", delimited([("a", 1)]))
    saved("d/b.xlsx", workbook(data=[HEADER, ["b", 2]])), saved("d/~$b.xlsx", b"Excel's lock")
    saved("d/costs.xlsx", workbook(data=[["item", "price"], ["GPU", 9]]))
    assert pairs(tmp_path / "d") == [("a", "1"), ("b", "2")]
