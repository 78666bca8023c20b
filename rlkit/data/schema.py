"""From a row to a task, by the columns that a file's first row shows."""

import re
from dataclasses import replace
from functools import lru_cache, partial
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from rlkit.core.images import Image
from rlkit.core.trace import Message, Task
from rlkit.data import columns, image_sources
from rlkit.data.answers import UnreadableAnswer, as_text
from rlkit.data.columns import ABSENT, ReadOptions, find, is_filled, read_cell
from rlkit.data.extraction import gold_answer
from rlkit.data.messages import as_listed, is_image, read_messages, read_tools
from rlkit.data.options import Options, read_options
from rlkit.data.readers.rows import Row, RowError, canonical
from rlkit.data.replies import Conversation, RepliedTask, ReplyColumns

_OPTION_COLUMN = re.compile(r"(?P<stem>(?:option|choice|answer|opt|op)_?|)(?P<first>[a01])")
_LAST_LINE_IS_A_NUMBER = re.compile(r"\nA:[^\n\w]*\d[^\n]*\s*\Z")


class Schema:
    def __init__(self, row: Row, keys: ReadOptions, *, arrow: bool) -> None:
        self.keys, self.arrow = keys, arrow
        prompts = columns.present(row, columns.PROMPTS, keys.answer_key)
        if chats := [name for name in prompts if isinstance(find(row, name), list)]:
            prompts = chats  # beside a list of messages, a text column is what it was made from
        if not prompts and find(row, "test_list") is not ABSENT and find(row, "text") is not ABSENT:  # MBPP's
            prompts = ["text"]
        before: tuple[str, ...] = (*columns.SYSTEMS, columns.TOOLS, *columns.CONTEXTS)
        after: tuple[str, ...] = ()
        if not keys.prompt_key and prompts in (["input", "instruction"], ["instruction"]):  # Alpaca's
            prompts, after = ["instruction"], ("input",)
        elif not keys.prompt_key and len(prompts) > 1 and "instruction" in prompts:
            prompts, before = prompts[:-1], ("instruction", *before)
        if keys.context_keys is not None:
            before, after = tuple(columns.require(row, name, "context_keys") for name in keys.context_keys), ()
        # The prompt's column, and any that must hold the same text. Likewise the answer's, of which there may be none.
        self.replies = ReplyColumns.of(row, prompts, keys) if keys.replies else None
        if self.replies and (keys.prompt_key or self.replies.prompt not in prompts):
            self.prompts = [self.replies.prompt or self.replies.names[0]]
        else:
            self.prompts = columns.choose(row, "prompt", keys.prompt_key, prompts)
        self.answers = self._answer_columns(row)

        used = *self.prompts, *self.answers, *(self.replies.names if self.replies else ())
        placed = keys.templated | set(map(canonical, used))
        # The columns that go before and after the question, where a row has them.
        self.before, self.after = (tuple(x for x in own if canonical(x) not in placed) for own in (before, after))
        options = _option_columns(row, self.answers)
        self.option_columns = () if placed & set(options) else options  # where each option has its own
        named = (keys.image_key,) if keys.image_key else ()
        self.images = image_sources.COLUMNS if keys.image_key is None else named  # the columns that may have some

    def _answer_columns(self, row: Row) -> list[str]:
        keys = self.keys
        is_read = keys.needs_answer or keys.wants_answer
        found = columns.present(row, columns.ANSWERS[: None if is_read else -1], self.prompts[0])
        if self.replies and not (is_read and (found or keys.answer_key)):
            return []
        if keys.needs_answer or keys.answer_key or (is_read and found):
            return columns.choose(row, "answer", keys.answer_key, found)
        return found if len(found) == 1 else []

    def parse(self, row: Row) -> Task:
        """Its messages, answer, options, tools and replies. `task` adds the rest."""
        for role, names in (("prompt", self.prompts), ("answer", self.answers)):
            if len(names) > 1:
                columns.check_alike(row, role, names)
        chat = self.replies.read(row, arrow=self.arrow) if self.replies else None
        messages = chat.prompt if chat else read_cell(row, self.prompts[0], read_messages)
        present = _among(self.before + self.after, tuple(row))
        cells = {name: cell for name in present if is_filled(cell := find(row, name))}
        tools = read_cell(row, columns.TOOLS, read_tools) if cells.pop(columns.TOOLS, None) else ()
        if cells:
            is_chat = isinstance(as_listed(find(row, self.prompts[0])), list)
            messages = self._with_context(messages, cells, is_chat=is_chat)
        answer, options = self._answer(row), self._options(row)
        task = Task(messages, _as_letter(answer, row) if options else answer, options=options, tools=tools)
        return self._with_replies(task, chat) if chat else task

    def _with_replies(self, task: Task, chat: Conversation) -> Task:
        """Where a reward needs a gold and the row has none, the reply is the gold."""
        assert self.replies
        if task.options and self.replies.from_answers:
            raise RowError("the answer of a multiple choice is no reply to train on. Add a column 'completion'.")
        if (self.keys.needs_answer or self.keys.wants_answer) and not self.answers:
            task = replace(task, answer=self._gold(chat.replies[0][-1]["content"]))
        return RepliedTask(**vars(task), replies=chat.replies, is_whole_chat=chat.is_whole_chat)

    def find_images(self, row: Row) -> list[image_sources.ImageSource]:
        """Their paths or bytes: those in the messages' parts, or else in the first column that has any."""
        if not self.images:
            return []
        prompt = as_listed(find(row, self.prompts[0]))
        contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else []
        parts = [part for content in contents if isinstance(content, list) for part in content if is_image(part)]
        cells = [parts, *(find(row, name) for name in _among(self.images, tuple(row)))]
        filled = (image_sources.sources_in(cell) for cell in cells if cell is not ABSENT)
        found: list[image_sources.ImageSource] = next(filter(None, filled), [])
        if parts and not found:
            raise RowError("a message has an image part, and the row has no image. Check task.image_key.")
        return found

    def task(self, row: Row, place: str, images: tuple[Image, ...]) -> Task:
        parsed = self.parse(row)
        if images:
            row = _without_images(row, self.images)
        used = {
            canonical(name)
            for name in (self.prompts[0], *self.answers[:1], *(self.replies.names if self.replies else ()))
        }
        info = {key: value for key, value in row.items() if canonical(key) not in used}
        return replace(parsed, info=info, row=row, place=place, images=images)

    def _with_context(self, messages: list[Message], cells: Row, *, is_chat: bool) -> list[Message]:
        """Text that the prompt already holds is not added again."""
        named = self.keys.context_keys is not None
        texts = {name: text for name, cell in cells.items() if (text := _context_text(cell, named))}
        system = [texts.pop(name) for name in list(texts) if canonical(name) in columns.SYSTEMS]
        *earlier, last = messages
        if named or not is_chat:
            before = [text for name, text in texts.items() if name in self.before and text not in last["content"]]
            after = [text for name, text in texts.items() if name in self.after and text != last["content"].strip()]
            last = {**last, "content": "\n\n".join([*before, last["content"], *after])}
        if system and not any(message["role"] in ("system", "developer") for message in earlier):
            earlier = [{"role": "system", "content": system[0]}, *earlier]
        return [*earlier, last]

    def _answer(self, row: Row) -> str:
        if not self.answers or not (self.keys.needs_answer or is_filled(find(row, self.answers[0]))):
            return ""
        return read_cell(row, self.answers[0], self._gold, UnreadableAnswer)

    def _gold(self, cell: Any) -> str:
        if isinstance(cell, list) and len(cell) == 1:
            cell = cell[0]
        text = as_text(cell, arrow=self.arrow)
        return gold_answer(text) if self.keys.worked_solutions and isinstance(cell, str) and is_worked(text) else text

    def _options(self, row: Row) -> Options:
        read = partial(read_options, arrow=self.arrow)
        if column := next((key for key in row if _is_options(key, row[key])), None):
            return read_cell(row, column, read)
        cells = [find(row, name) for name in self.option_columns]
        filled = list(takewhile(is_filled, cells))
        if any(map(is_filled, cells[len(filled) :])):
            raise RowError(f"the option '{self.option_columns[len(filled)]}' is empty, and a later one is not.")
        return read_cell({"options": filled}, "options", read) if filled else ()


def is_worked(answer: str) -> bool:
    """Whether it is a worked solution that marks its final answer."""
    marked = "####" in answer or "\\boxed" in answer or "\\fbox" in answer
    return marked or ("\nA:" in answer and bool(_LAST_LINE_IS_A_NUMBER.search(answer)))


@lru_cache(maxsize=256)
def _among(names: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    """The names that a row with these keys may have. Most rows of a file have the same keys."""
    known = {canonical(key) for key in keys}
    return tuple(name for name in names if known & {canonical(name), canonical(name.partition(".")[0])})


def _context_text(cell: Any, named: bool) -> str | None:
    """A column that the user has not named counts only if it is text."""
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n\n".join(cell).strip()
    if isinstance(cell, str):
        return cell.strip()
    return as_text(cell) if named else None


def _option_columns(row: Row, answers: list[str]) -> tuple[str, ...]:
    """Such as `A, B, C` or `option_1, option_2`. Numbers under bare letters may instead be the terms of a sum."""
    names = {canonical(key).strip("()._"): canonical(key) for key in row}
    answer = str(find(row, answers[0])).strip("(). ").lower().removeprefix("option ") if answers else ""
    for found in filter(None, map(_OPTION_COLUMN.fullmatch, sorted(names))):
        labels = ascii_lowercase if found["first"] == "a" else map(str, range(int(found["first"]), 26))
        run = tuple(takewhile(names.__contains__, (found["stem"] + label for label in labels)))
        texts = [str(find(row, names[name]) or 0).strip().lower() for name in run]
        is_wordy, is_index = any(map(str.isalpha, "".join(texts))), bool(re.fullmatch(r"[0-5](\.0)?", answer))
        points = answer[:2].rstrip("). ") in run or ((is_wordy or len(run) > 3) and (answer in texts or is_index))
        fits = (points or (is_wordy and len(run) > 2)) if found["first"] == "a" else is_wordy and is_index
        if len(run) > 1 and (fits or found["stem"].startswith(("op", "choice"))):
            return tuple(names[name] for name in run)
    return ()


def _is_options(key: str, cell: Any) -> bool:
    if key.strip().lower() not in columns.OPTIONS or not is_filled(cell):
        return False
    return not isinstance(cell, dict) or "text" in cell or all(len(label) == 1 for label in cell)


def _as_letter(answer: str, row: Row) -> str:
    """In ARC, some rows label their options 1, 2, ... and the rest A, B, ..."""
    cells = (cell for key, cell in row.items() if isinstance(cell, dict) and _is_options(key, cell))
    labels = next(cells, {}).get("label")
    return ascii_uppercase[labels.index(answer)] if isinstance(labels, list) and answer in labels[:26] else answer


def _without_images(value: Any, names: tuple[str, ...]) -> Any:
    """The task holds them, so that their bytes do not go into checkpoints as text."""
    if is_image(value):
        return {"type": "image"}
    if isinstance(value, dict):
        known = {canonical(name) for name in names}
        kept = {key: item for key, item in value.items() if canonical(key) not in known}
        below = {key: tuple(c.partition(".")[2] for c in known if c.startswith(f"{canonical(key)}.")) for key in kept}
        return {key: _without_images(item, below[key]) for key, item in kept.items()}
    return [_without_images(item, ()) for item in value] if isinstance(value, list) else value
