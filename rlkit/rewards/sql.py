"""The reward for text to SQL: the reply's query and the gold query, run on a read-only SQLite database."""

import re
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rlkit.config import registry
from rlkit.config.settings import Positive, Size
from rlkit.core.trace import Task, Trace
from rlkit.data.columns import find
from rlkit.rewards.code_blocks import code_blocks, last_like

MAX_VALUE_BYTES = 1 << 20
MAX_PATTERN_BYTES = 1000  # nothing can interrupt one LIKE
_LANGUAGES = ("sql", "sqlite", "sqlite3", "mysql", "postgresql", "postgres")
_QUERY = re.compile(r"\A(?:\s|--[^\n]*\n|/\*.*?\*/)*+(?:select|with|values)\b", re.IGNORECASE | re.DOTALL)
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|\w+|[^\s;]""", re.DOTALL)

Rows = list[tuple[Any, ...]]


class _Gold(NamedTuple):
    rows: Rows
    columns: int
    ends: list[int]  # of the runs of rows within which it leaves the order open


class Sql:
    """1 if the reply's query gives the rows of the gold query. Their order counts only where the gold orders them.

    `database` is a file, or a folder in which each row's `database` or `db_id` is looked up.
    """

    def __init__(self, *, database: str | None = None, seconds: Positive = 5, max_rows: Size = 100_000) -> None:
        self.database = Path(database).expanduser() if database else None
        if self.database and not self.database.exists():
            raise ValueError(f"there is no database {self.database} (looked from {Path.cwd()})")
        self.seconds, self.max_rows = seconds, max_rows
        self._gold = lru_cache(maxsize=256)(self._gold)  # type: ignore[method-assign]

    def problem(self, task: Task, **_: object) -> str | None:
        if not (path := self._path(task)):
            return "names no database that exists, in a column `database` or in task.rewards.sql.database"
        try:
            with _opened(path, self.seconds) as connection:
                connection.execute(f"EXPLAIN {_unfenced(task.answer)}")
        except (sqlite3.Error, ValueError) as error:
            return f"has a gold query that {path.name} cannot run ({error})"
        return None

    def instruction(self, task: Task) -> str:
        asked = "Write one SQLite query, in a ```sql block."
        if any("create table" in message["content"].lower() for message in task.messages):
            return asked
        return f"The database has these tables:\n{_schema(self._path(task))}\n{asked}"

    def __call__(self, trace: Trace) -> float:
        path, gold = self._path(trace.task), _unfenced(trace.task.answer)
        if path is None:
            raise FileNotFoundError("the row's database is gone")
        expected = self._gold(path, gold)
        if not (blocks := code_blocks(trace, _LANGUAGES)):
            return 0.0
        with _opened(path, self.seconds) as connection:
            try:
                found, columns = _rows(connection, last_like(_QUERY, blocks), len(expected.rows) + 1)
            except (sqlite3.Error, ValueError, MemoryError) as error:
                if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_IOERR", "SQLITE_CORRUPT")):
                    raise  # the database's fault, and not the query's
                return 0.0
        runs = [slice(*pair) for pair in pairwise([0, *expected.ends])]
        is_alike = (len(found), columns) == (len(expected.rows), expected.columns)
        return float(is_alike and all(Counter(found[run]) == Counter(expected.rows[run]) for run in runs))

    def _gold(self, path: Path, gold: str) -> _Gold:
        with _opened(path, self.seconds) as connection:
            try:
                rows, columns = _rows(connection, gold, self.max_rows + 1)
            except sqlite3.Error as error:
                raise RuntimeError(
                    f"the gold query fails ({error}); task.rewards.sql.seconds is {self.seconds:g}"
                ) from None
        if len(rows) > self.max_rows:
            raise RuntimeError(f"the gold query gives more than task.rewards.sql.max_rows ({self.max_rows:,}) rows")
        if (end := _end_of_order(gold)) is None:
            return _Gold(rows, columns, [len(rows)])
        # Its ties show when they are broken one way and then the other.
        try:
            with _opened(path, 2 * self.seconds) as connection:
                keys = ("".join(f", {n + 1} {way}" for n in range(columns)) for way in ("ASC", "DESC"))
                up, down = (_rows(connection, f"{gold[:end]}{each} {gold[end:]}", len(rows))[0] for each in keys)
        except sqlite3.Error:
            up = down = rows
        return _Gold(rows, columns, list(_common_ends(rows, up, down)))

    def _path(self, task: Task) -> Path | None:
        names = [cell for key in ("database", "db_id") if isinstance(cell := find(task.info, key), str) and cell]
        if self.database and self.database.is_file() and not isinstance(find(task.info, "database"), str):
            return self.database
        data_file = Path(task.place.rpartition(", ")[0])
        folders = [*filter(None, [self.database]), data_file.parent, Path()]
        for name in names[:1]:
            for path in (
                folder / own for folder in folders for own in (name, f"{name}.sqlite", f"{name}/{name}.sqlite")
            ):
                if path.is_file():
                    return path
        return self.database if self.database and self.database.is_file() and not names else None


def _end_of_order(query: str) -> int | None:
    """Where its own ORDER BY ends, if it has one outside every subquery and window."""
    depth, end, last = 0, None, ""
    for token in (each for each in _TOKEN.finditer(query) if not each[0].startswith(("--", "/*"))):
        depth += {"(": 1, ")": -1}.get(word := token[0].upper(), 0)
        if depth == 0 and word == "LIMIT":
            break
        if end or (depth, last, word) == (0, "ORDER", "BY"):
            end = token.end()
        last = word
    return end


def _common_ends(*orders: Rows) -> Iterator[int]:
    """The places up to which all the orders hold the same rows, and the end."""
    sums = [0] * len(orders)
    for place, rows in enumerate(zip(*orders, strict=False), 1):
        sums = [total + hash(repr(row)) for total, row in zip(sums, rows, strict=True)]
        if len(set(sums)) == 1:
            yield place
    yield len(orders[0])


@contextmanager
def _opened(path: Path, seconds: float) -> Iterator[sqlite3.Connection]:
    """It can only read. The limit is on this thread's own processor time, which a busy machine does not use up."""
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        deadline = time.thread_time() + seconds
        connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, MAX_PATTERN_BYTES)
        connection.set_authorizer(_authorize)
        connection.set_progress_handler(lambda: time.thread_time() > deadline, 10_000)
        # A few operations may be so slow that the handler's turn never comes.
        (timer := threading.Timer(5 * seconds, connection.interrupt)).start()
        try:
            yield connection
        finally:
            timer.cancel()
            timer.join()


def _authorize(action: int, table: str | None, *_: object) -> int:
    """SQLite asks about its schema when a query first uses a function such as `json_each`. It writes nothing."""
    is_reading = action in _READING or (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
    return sqlite3.SQLITE_OK if is_reading else sqlite3.SQLITE_DENY


def _rows(connection: sqlite3.Connection, query: str, most: int) -> tuple[Rows, int]:
    cursor = connection.execute(query.strip().rstrip(";"))
    if cursor.description is None:
        raise sqlite3.ProgrammingError("it is no query")
    return [tuple(map(_comparable, row)) for row, _ in zip(cursor, range(most), strict=False)], len(cursor.description)


def _comparable(value: Any) -> Any:
    """Sums in another order differ in their last digits. A long value is kept only as a hash, to bound the memory."""
    if isinstance(value, float) and not value.is_integer():
        return float(f"{value:.12g}")
    return (len(value), hash(value)) if isinstance(value, str | bytes) and len(value) > 256 else value


@lru_cache(maxsize=256)
def _schema(path: Path) -> str:
    with _opened(path, 60) as connection:
        query = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        return "\n".join(text if "--" in text else " ".join(text.split()) for (text,) in connection.execute(query))


def _unfenced(gold: str) -> str:
    return re.sub(r"\A```\w*|```\Z", "", gold.strip()).strip()


_METHODS: dict[str, Any] = {"task": Sql.problem, "instruction": Sql.instruction}
registry.reward(
    "sql", reference=lambda task: f"```sql\n{_unfenced(task.answer)}\n```", stateless=True, replaceable=True, **_METHODS
)(Sql)
