"""Which columns hold what: the names that are known, and the user's choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlkit.core.errors import suggest
from rlkit.data.readers.rows import Row, RowError, canonical

# A name in an earlier rank wins: beside `answer`, `solution` is the working, as in MATH.
PROMPTS = (
    ("prompt", "question", "problem", "input", "context_messages", "messages", "query", "instruction"),
    ("conversations", "conversation"),
)
ANSWERS = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "label", "target", "gold", "final_answer", "expected_answer", "answerkey"),
    ("solution",),
    ("correct_answer", "correct", "output"),  # only where a reward needs an answer
)
COMPLETIONS = (("completion",), ("response", "output", "reply"), ("solution",))
CHATS = ("messages", "conversations", "conversation")
PAIR = ("chosen", "rejected")
CONTEXTS = ("context", "passage", "body", "story", "article", "paragraph", "document")
SYSTEMS = ("system", "system_prompt", "system_message")
TOOLS = "tools"
OPTIONS = ("options", "choices")
ABSENT = object()


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source, mostly by the `task` keys of the same names. None means to infer it from the data."""

    splits: tuple[str, ...]  # in order of preference, for a folder, data set or workbook that has several
    prompt_key: str | None
    answer_key: str | None
    context_keys: Sequence[str] | None
    image_key: str | Literal[False] | None
    encoding: str | None
    choice_answers: str | None
    decimal_comma: bool | None
    worked_solutions: bool  # whether they are cut to their final answers
    max_image_pixels: int
    fetch_image_urls: bool
    subset: str | None = None
    templated: frozenset[str] = frozenset()  # the columns that the user's prompt template already places
    needs_answer: bool = True
    wants_answer: bool = False  # a reward may read one, if the rows have any
    skip_unreadable: bool = False
    replies: int = 0  # that each row has, for learning from a data set: 1, or 2 for a pair
    needs_replies: bool = False
    completion_key: str | None = None
    answers_are_replies: bool = True  # in rows that have no other


def find(row: Any, name: str) -> Any:
    """The cell, or ABSENT. A dotted name reaches into a nested column."""
    if not isinstance(row, dict):
        return ABSENT
    if name in row:
        return row[name]
    head, dot, rest = name.partition(".")
    if dot and head in row:
        return find(row[head], rest)
    by_name = {canonical(key): value for key, value in row.items()}
    if canonical(name) in by_name or not dot:
        return by_name.get(canonical(name), ABSENT)
    return find(by_name.get(canonical(head)), rest)


def is_filled(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell) and not cell.isspace()
    return cell is not None and cell is not ABSENT and cell != [] and cell == cell  # pandas writes a gap as NaN


def read_cell(row: Row, column: str, convert: Callable[[Any], Any], if_empty: type[RowError] = RowError) -> Any:
    """`if_empty` is raised for a cell that is missing or empty."""
    cell = find(row, column)
    if cell is ABSENT:
        raise if_empty(f"there is no column '{column}', which the first row has.")
    if not is_filled(cell) and not isinstance(cell, float):
        raise if_empty(f"'{column}' is empty.")
    try:
        return convert(cell)
    except RowError as error:
        raise type(error)(f"'{column}' {error}") from None


def present(row: Row, ranks: tuple[tuple[str, ...], ...], taken: str | None) -> list[str]:
    """The row's columns of the first rank that it has any of."""
    found = ([name for name in rank if name != taken and find(row, name) is not ABSENT] for rank in ranks)
    return next(filter(None, found), [])


def require(row: Row, name: str, key: str) -> str:
    if find(row, name) is ABSENT:
        raise RowError(f"there is no column '{name}', which task.{key} names. {suggest(name, names_in(row))}")
    return name


def choose(row: Row, role: str, given: str | None, candidates: list[str]) -> list[str]:
    """The column for a role, followed by any others, which must hold the same in every row."""
    if given is not None:
        return [require(row, given, f"{role}_key")]
    if not candidates:
        raise RowError(f"found no {role} among the columns ({', '.join(names_in(row))}). Set task.{role}_key.")
    return candidates


def check_alike(row: Row, role: str, columns: list[str]) -> None:
    cells = [cell for name in columns if (cell := find(row, name)) is not ABSENT]
    if len({str(cell).strip() for cell in cells}) > 1:
        both = " or ".join(f"'{name}'" for name in columns)
        raise RowError(f"the {role} could be in {both}. Choose with task.{role}_key.")


def names_in(row: Row) -> list[str]:
    nested = [f"{key}.{inner}" for key, value in row.items() if isinstance(value, dict) for inner in value]
    return [*row, *nested][:30]
