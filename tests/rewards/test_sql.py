import sqlite3
from contextlib import closing

import pytest

import rlkit
from tests.support import runs

GOLD = "SELECT name FROM people WHERE age > 30"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture
def database(tmp_path):
    (folder := tmp_path / "a #1?" / "shop").mkdir(parents=True)
    with closing(sqlite3.connect(path := folder / "shop.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE people (name TEXT, age INT)")
        connection.executemany("INSERT INTO people VALUES (?, ?)", [("Ann", 40), ("Bo", 35), ("Bo", 50), ("Cy", 20)])
    return path


def scores(database, gold, *replies, **parameters):
    overrides = {"task.rewards": {"sql": {"database": database, **parameters}}}
    return [
        each["sql"] for each in rlkit.score(overrides, replies, data=[{"question": "?", "answer": gold}] * len(replies))
    ]


def test_the_rows_must_be_the_same_and_their_order_counts_only_where_the_gold_orders(database):
    reversed_rows = f"```sql\n{GOLD} ORDER BY name DESC;\n```"
    wrong = [
        "SELECT DISTINCT name FROM people WHERE age > 30",
        "SELECT name FROM people",
        "SELECT nothing",
        "",
        "-- no",
    ]
    assert scores(database, GOLD, GOLD, reversed_rows, f"So: ```sql {GOLD}```", *wrong) == [1, 1, 1] + [0] * len(wrong)
    assert scores(database, f"{GOLD} order\nby name", f"{GOLD} ORDER BY 1", reversed_rows) == [1, 0]
    for gold in (f"SELECT * FROM ({GOLD} ORDER BY name)", f"{GOLD} AND name != ' order by ' -- order by name"):
        assert scores(database, gold, reversed_rows) == [1]
    assert scores(database, "SELECT 0.1 + 0.2, 2", "SELECT 0.3, 2.0", "SELECT 0.31, 2", "SELECT 0.3, '2'") == [1, 0, 0]


def test_the_query_is_found_however_the_reply_wraps_it(database):
    replies = [
        f"<answer>{GOLD}</answer>",
        f"<answer>```sqlite3\n{GOLD}\n```</answer>",
        "```SQL SELECT name\nFROM people WHERE age > 30```.",
        f"```sql\n-- So:\n{GOLD}\n```\nThe filter is\n```sql\nWHERE age > 30\n```\nIt gives\n```\nAnn\n```",
        """SELECT value FROM json_each('["Ann", "Bo", "Bo"]')""",
    ]
    assert scores(database, GOLD, *replies) == [1] * len(replies)


@pytest.mark.parametrize("ending", ["", ";", " -- sorted", " LIMIT 4"])
def test_rows_that_tie_in_the_golds_order_may_come_in_any(database, ending):
    query = "SELECT age FROM people ORDER BY lower(name)"
    assert scores(database, query + ending, f"{query}, age", f"{query}, -age", f"{query} DESC") == [1, 1, 0]


def test_a_reply_can_change_and_make_nothing_and_no_statement_passes_for_an_empty_result(database, tmp_path):
    before = runs.contents(tmp_path)
    replies = [
        "DELETE FROM people",
        "SELECT 1 WHERE 0; DROP TABLE people",
        f"ATTACH '{tmp_path / 'new.db'}' AS other",
        f"VACUUM INTO '{tmp_path / 'copy.db'}'",
        "PRAGMA writable_schema = 1",
        "CREATE TEMP TABLE t (x)",
        "/* nothing */",
        "SELECT 1, 2 WHERE 0",
        "UPDATE sqlite_master SET name = 1 RETURNING 1",
    ]
    assert scores(database, f"{GOLD} AND 0", "SELECT 1 WHERE 0", *replies) == [1] + [0] * len(replies)
    assert runs.contents(tmp_path) == before


def test_endless_and_huge_queries_score_0(database):
    replies = [f"{ENDLESS}SELECT max(i) FROM n", f"{ENDLESS}SELECT i FROM n", "SELECT zeroblob(900000000)"]
    replies.append(f"{ENDLESS}SELECT max(instr(hex(zeroblob(90000 + i)), hex(zeroblob(45000)) || 1)) FROM n")
    assert scores(database, GOLD, *replies, seconds=0.3, timeout=30) == [0, 0, 0, 0]


def test_a_row_may_name_its_database_and_the_instruction_shows_the_tables(database, plan):
    rows = [{"question": "?", "answer": GOLD, "database": "shop/shop.sqlite"}]
    beside = runs.write_lines(database.parents[1] / "rows.jsonl", rows)
    assert rlkit.score({"task": "custom", "task.train": beside, "task.rewards": "sql"}, [GOLD]) == [{"sql": 1}]
    spider = {"task.rewards": {"sql": {"database": database.parents[1]}}}
    assert rlkit.score(spider, [GOLD], data=[{"question": "?", "answer": GOLD, "db_id": "shop"}]) == [{"sql": 1}]
    made = plan(f"task.train='{beside}'", "task.rewards=sql")
    assert "CREATE TABLE people (name TEXT, age INT)" in next(iter(made.data.samples.values()))[0].text


@pytest.mark.parametrize(
    ("gold", "parameters", "reason"),
    [
        ("SELECT height FROM people", {}, "row 1: .* cannot run .no such column: height"),
        (GOLD, {"max_rows": 2}, r"more than task.rewards.sql.max_rows \(2\)"),
        (f"{ENDLESS}SELECT max(i) FROM n", {"seconds": 0.1}, "the gold query fails .interrupted"),
        (GOLD, {"database": "absent.db"}, "there is no database absent.db"),
        (GOLD, {"database": None}, "names no database that exists"),
    ],
)
def test_a_gold_that_cannot_be_run_is_an_error_and_no_0(database, gold, parameters, reason):
    with pytest.raises(rlkit.RunError, match=reason):
        scores(parameters.pop("database", database), gold, GOLD, **parameters)
