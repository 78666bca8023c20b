"""From a row to a task: which columns hold the prompt and the answer, and what may be in them."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import numpy as np

from rlkit.core.errors import suggest
from rlkit.core.images import MARKER, Image
from rlkit.core.trace import Message, Task
from rlkit.tasks.data import pictures
from rlkit.tasks.data.csv_rows import embedded_list
from rlkit.tasks.data.rows import Row, RowError, canonical
from rlkit.tasks.rewards.extraction import gold_answer

PROMPTS = ("prompt", "question", "problem", "input", "context_messages", "messages", "query", "instruction")
# A name in an earlier rank wins: beside `answer`, `solution` is the working, as in MATH.
ANSWERS = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "label", "target", "gold", "final_answer", "expected_answer", "answerkey"),
    ("solution",),
)
OPTIONS = ("options", "choices")
ROLES = ("system", "developer", "user", "assistant", "tool")
_ABSENT = object()
_LISTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


@dataclass(frozen=True)
class Keys:
    """The user's choice of columns; None detects one."""

    prompt: str | None = None
    answer: str | None = None
    needs_answer: bool = True
    image: str | Literal[False] | None = None
    allowed: pictures.Allowed = pictures.Allowed()  # noqa: RUF009  (it is frozen)

    def roles_in(self, columns: list[str]) -> int:
        prompts = [canonical(self.prompt)] if self.prompt else PROMPTS
        answers = [canonical(self.answer)] if self.answer else [name for rank in ANSWERS for name in rank]
        return any(name in columns for name in prompts) + any(name in columns for name in answers)


@dataclass(frozen=True)
class Layout:
    prompt: str
    answer: str | None
    images: tuple[str, ...]  # the columns in which a row may have some

    @classmethod
    def detect(cls, row: Row, keys: Keys) -> "Layout":
        """From a file's first row. Every other row is then held to it."""
        prompts = [name for name in PROMPTS if _find(row, name) is not _ABSENT and name != keys.answer]
        if chats := [name for name in prompts if isinstance(_find(row, name), list)]:
            prompts = chats  # beside a list of messages, a text column is what it was made from
        prompt = _choose(row, "prompt", keys.prompt, prompts)
        ranks = ([name for name in rank if _find(row, name) is not _ABSENT and name != prompt] for rank in ANSWERS)
        answers = next(filter(None, ranks), [])
        images = pictures.COLUMNS if keys.image is None else (keys.image,) if keys.image else ()
        if not (keys.needs_answer or keys.answer) and len(answers) != 1:
            return cls(prompt, None, images)
        return cls(prompt, _choose(row, "answer", keys.answer, answers), images)

    def parts(self, row: Row) -> tuple[list[Message], str, tuple[str, ...]]:
        """The messages, the answer and the options."""
        messages = _read(row, self.prompt, _messages)
        answer = "" if self.answer is None else _read(row, self.answer, _answer)
        column = next((key for key in row if _is_options(key, row[key])), None)
        return messages, answer, _read(row, column, _options) if column else ()

    def sources(self, row: Row) -> list[pictures.Source]:
        """Of its pictures: those in the messages' parts, or else in the first column that has any."""
        if not self.images:
            return []
        prompt = _find(row, self.prompt)
        prompt = embedded_list(prompt.strip()) if isinstance(prompt, str) and _LISTED_MESSAGES.match(prompt) else prompt
        contents = [message["content"] for message in prompt] if isinstance(prompt, list) else []
        parts = [part for content in contents if isinstance(content, list) for part in content if _is_picture(part)]
        cells = [parts, *(cell for name in self.images if (cell := _find(row, name)) is not _ABSENT)]
        found: list[pictures.Source] = next(filter(None, map(pictures.sources_in, cells)), [])
        if parts and not found:
            raise RowError("a message has an image part, and the row has no image. Check task.image_key.")
        return found

    def task(self, row: Row, place: str, images: tuple[Image, ...]) -> Task:
        messages, answer, options = self.parts(row)
        if images:
            row = _without_pictures(row, self.images)
        used = {canonical(self.prompt), canonical(self.answer or "")}
        info = {key: value for key, value in row.items() if canonical(key) not in used}
        return Task(messages, answer, info, options, row=row, place=place, images=images)


def _without_pictures(value: Any, columns: tuple[str, ...]) -> Any:
    """The task holds them, so that their bytes do not go into checkpoints as text."""
    if _is_picture(value):
        return {"type": "image"}
    if isinstance(value, dict):
        names = {canonical(column) for column in columns}
        kept = {key: item for key, item in value.items() if canonical(key) not in names}
        below = {key: tuple(c.partition(".")[2] for c in names if c.startswith(f"{canonical(key)}.")) for key in kept}
        return {key: _without_pictures(item, below[key]) for key, item in kept.items()}
    return [_without_pictures(item, ()) for item in value] if isinstance(value, list) else value


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _is_options(key: str, value: Any) -> bool:
    if key.strip().lower() not in OPTIONS or value in (None, "", []):
        return False
    return not isinstance(value, dict) or "text" in value or all(len(label) == 1 for label in value)


def _choose(row: Row, role: str, given: str | None, candidates: list[str]) -> str:
    if given is not None and _find(row, given) is _ABSENT:
        raise RowError(f"there is no column '{given}', which task.{role}_key names. {suggest(given, _names(row))}")
    if given is None and not candidates:
        raise RowError(f"none of the columns ({', '.join(_names(row))}) is known as the {role}. Set task.{role}_key.")
    if given is None and len(candidates) > 1:
        both = " or ".join(f"'{name}'" for name in candidates)
        raise RowError(f"the {role} could be in {both}. Choose with task.{role}_key.")
    return given or candidates[0]


def _names(row: Row) -> list[str]:
    nested = [f"{key}.{inner}" for key, value in row.items() if isinstance(value, dict) for inner in value]
    return [*row, *nested][:30]


def _find(row: Any, name: str) -> Any:
    if not isinstance(row, dict):
        return _ABSENT
    if name in row:
        return row[name]
    head, dot, rest = name.partition(".")
    if dot and head in row:
        return _find(row[head], rest)
    by_name = {canonical(key): value for key, value in row.items()}
    if canonical(name) in by_name or not dot:
        return by_name.get(canonical(name), _ABSENT)
    return _find(by_name.get(canonical(head)), rest)


def _read(row: Row, column: str, convert: Callable[[Any], Any]) -> Any:
    value = _find(row, column)
    if value is _ABSENT:
        raise RowError(f"there is no column '{column}', which the first row has.")
    try:
        if value is None or value == [] or (isinstance(value, str) and (not value or value.isspace())):
            raise RowError("is empty.")
        return convert(value)
    except RowError as error:
        raise RowError(f"'{column}' {error}") from None


def _messages(value: Any) -> list[Message]:
    if isinstance(value, str):
        if not (value.startswith("[") and _LISTED_MESSAGES.match(value)):
            return [{"role": "user", "content": value}]
        if isinstance(value := embedded_list(value.strip()), str):
            raise RowError("looks like a list of messages, but is not valid JSON. Save the data as JSONL or Parquet.")
    if not isinstance(value, list):
        raise RowError(f"must be text or a list of messages, not {value!r:.60}.")
    messages = [_message(message) for message in value]
    if messages[-1]["role"] == "assistant":
        raise RowError("ends with an assistant's message, which would show the model the answer. Remove that turn.")
    if not messages[-1]["content"].strip():
        raise RowError("ends with an empty message.")
    return messages


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise RowError(f"must hold messages whose role is one of {', '.join(ROLES)}, not {message!r:.60}.")
    content = message.get("content")
    if isinstance(content, list):  # some templates render a list of parts as an empty message
        texts = [MARKER if _is_picture(part) else isinstance(part, dict) and part.get("text") for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise RowError("has a message part that is neither text nor an image.")
        content = "".join(map(str, texts))
    if not isinstance(content, str):
        raise RowError(f"has a message without text content: {message!r:.60}.")
    # Parquet gives each message every key that any has, as null.
    extras = {key: value for key, value in message.items() if value is not None} if len(message) > 2 else {}
    return {**extras, "role": message["role"], "content": content}


def _answer(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return gold_answer(value) if isinstance(value, str) else _as_text(value)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        raise RowError(f"holds {value}.")
    if isinstance(value, float):  # 72.0 is how pandas saves 72, and 1e-07 would read as maths in e
        single = np.float32(value) if abs(value) < 1e38 else None  # a float32 column's 0.1 arrives as 0.10000000149
        digits = str(single) if single is not None and float(single) == value and len(repr(value)) > 15 else repr(value)
        return format(Decimal(digits).normalize(), "f")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)


def _options(value: Any) -> tuple[str, ...]:
    value = embedded_list(value.strip()) if isinstance(value, str) else value
    if isinstance(value, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        value = value["text"] if "text" in value else [item for _, item in sorted(value.items()) if item is not None]
    if not isinstance(value, list) or not 2 <= len(value) <= 26:
        raise RowError(f'must be a list of 2 to 26 options, such as ["red", "blue"], not {value!r:.60}.')
    return tuple(map(_as_text, value))
