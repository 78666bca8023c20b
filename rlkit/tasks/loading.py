"""Reading tasks from a JSONL file or a data set on the hub."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlkit.core.errors import ConfigError, suggest
from rlkit.core.hub import Unavailable, hub_problem, is_hub_name
from rlkit.core.trace import Task

Row = dict[str, Any]


def load_tasks(source: str | Path, *, prompt_key: str | None = None, answer_key: str | None = None) -> Sequence[Task]:
    """The tasks of a JSONL file or hub data set. The keys default to `prompt` and `answer`."""
    rows = _hub_rows(str(source)) if is_hub_name(str(source)) else _file_rows(Path(source).expanduser())
    tasks = [_task(row, place, prompt_key or "prompt", answer_key or "answer") for place, row in rows]
    if not tasks:
        raise ConfigError(f"{source} has no rows.")
    return tasks


def _hub_rows(name: str) -> Iterator[tuple[str, Row]]:
    if problem := hub_problem(name, ".gitattributes", "dataset"):
        raise Unavailable(f"cannot fetch the data set {name}: {problem}. Give a local file instead.")
    import datasets

    for number, row in enumerate(datasets.load_dataset(name, split="train"), 1):
        yield f"{name}, row {number}", row


def _file_rows(path: Path) -> Iterator[tuple[str, Row]]:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            place = f"{path}, line {number}"
            try:
                row = json.loads(line.decode("utf-8-sig"))
            except ValueError as error:
                raise ConfigError(f"{place}: not a line of UTF-8 JSON ({error}).") from None
            if not isinstance(row, dict):
                raise ConfigError(f'{place}: a row must be an object, such as {{"prompt": "1+1?", "answer": "2"}}.')
            yield place, row


def _task(row: Row, place: str, prompt_key: str, answer_key: str) -> Task:
    prompt, answer = _column(row, prompt_key, place, "prompt_key"), _column(row, answer_key, place, "answer_key")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ConfigError(f"{place}: '{prompt_key}' must be text, or a list of messages with a role and text content.")
    if not isinstance(answer, str | int | float) or not str(answer).strip():
        raise ConfigError(f"{place}: '{answer_key}' must be text or a number, not {answer!r}.")
    return Task(
        messages, str(answer), {key: value for key, value in row.items() if key not in (prompt_key, answer_key)}
    )


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(k), str) and message[k] for k in ("role", "content")
    )


def _column(row: Row, key: str, place: str, setting: str) -> Any:
    value: Any = row
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            raise ConfigError(f"{place}: there is no column '{key}'. {suggest(key, row)} Name it with task.{setting}.")
        value = value[part]
    return value
