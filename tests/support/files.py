"""Data files as text or bytes, and what the reader makes of them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet

import rlkit


def pairs(source, **keys):
    return [(task.messages[-1]["content"], task.answer) for task in rlkit.load_tasks(source, **keys)]


def delimited(rows, delimiter=",", header=("prompt", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()
