"""Tasks in compressed blocks that spill to disk, so that a large file costs a few bytes of memory for each row."""

import bisect
import copy
import io
import json
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from rlkit.core.errors import ConfigError
from rlkit.core.images import MARKER, Image
from rlkit.core.trace import Task
from rlkit.data import image_sources
from rlkit.data.answers import DecimalMark, UnreadableAnswer, with_decimal_point
from rlkit.data.columns import ReadOptions
from rlkit.data.options import READINGS, ChoiceReading
from rlkit.data.readers.rows import MAX_ROW_CHARACTERS, Row, RowError, Rows, too_large
from rlkit.data.replies import RepliedTask, ReplyColumns
from rlkit.data.schema import Schema

BLOCK_ROWS = 256
BLOCK_IMAGE_BYTES = 1 << 20
IN_MEMORY_BYTES = 64 << 20


class _File:
    """A file, with what holds for all of its rows."""

    def __init__(self, rows: Rows, schema: Schema) -> None:
        self.rows, self.schema = rows, schema
        self.choices = ChoiceReading(schema.keys.choice_answers)
        self.decimals = DecimalMark(rows.semicolons)

    def observe(self, number: int, task: Task) -> None:
        if task.options and task.answer:
            self.choices.observe(task.answer, task.options)
        elif self.schema.keys.decimal_comma is None:
            self.decimals.observe(number, task.answer)

    @property
    def has_decimal_comma(self) -> bool:
        return bool(self.schema.keys.decimal_comma or self.decimals.comma)

    def task(self, number: int, row: Row, *seen: tuple[str, bytes | None]) -> Task:
        """`seen` has each image's digest, and its bytes if they were fetched. A file is read again."""
        place, sources = self.rows.place(number), self.schema.find_images(row) if seen else []
        try:
            pairs = zip(seen, sources, strict=True)
            images = [image_sources.read(fetched or source, self.rows.folder) for (_, fetched), source in pairs]
        except RowError as error:
            raise ConfigError(f"{place}: {error}") from None
        if [image.digest for image in images] != [digest for digest, _ in seen]:
            raise ConfigError(f"{place}: an image's file has changed since the data were loaded.")
        task = self.schema.task(row, place, tuple(images))
        if task.options and task.answer:
            return replace(task, answer=self.choices.option(task.answer, task.options))
        return replace(task, answer=with_decimal_point(task.answer)) if self.has_decimal_comma else task


class TaskTable(Sequence[Task]):
    """Each row is checked as it is added, and becomes a `Task` when it is read."""

    def __init__(self) -> None:
        self.notes: list[str] = []  # whatever was skipped or inferred
        self.most_images = 0  # in one task
        self.empty_places = 0  # tasks with a marker and no image
        self.reply_columns: list[ReplyColumns] = []  # of each file that has replies
        self._has_plain_rows = False
        self._store = _Store()
        self._blocks: list[tuple[_File | None, int, int, int]] = []  # file, offset, stored size, full size
        self._starts = [0]
        self._facts = array("Q")  # three for each row: the digests of its prompt and its answer, and its bytes
        self._rows = xxh3_64()  # of every column of the files' rows
        self._chosen: NDArray[np.intp] | None = None
        self._cached: tuple[int, list[Any]] = (-1, [])

    @classmethod
    def of(
        cls, tasks: Sequence[Task], name: str, *, needs_answer: bool, answers_are_replies: bool = False
    ) -> "TaskTable":
        """From a generator's tasks, which no reader has checked."""
        table = cls()
        if answers_are_replies:
            table.reply_columns.append(ReplyColumns("messages", ("answer",), from_answers=True))
            tasks = [RepliedTask(**vars(t), replies=([{"role": "assistant", "content": t.answer}],)) for t in tasks]
        for start in range(0, len(tasks), BLOCK_ROWS):
            block = list(enumerate(tasks[start : start + BLOCK_ROWS], start + 1))
            for number, task in block:
                try:
                    _check_generated(task, needs_answer)
                    table._describe(task, task.images)
                except RowError as error:
                    raise ConfigError(f"{name}, task {number}: {error}") from None
            table._write(None, [replace(task, place=task.place or f"{name}, task {n}") for n, task in block])
        return table

    def add(self, rows: Rows, keys: ReadOptions) -> None:
        file, before, held = None, len(self), 0
        skipped, first_skipped = 0, ""
        block: list[tuple[Any, ...]] = []
        for number, row in rows.numbered:
            try:
                file = file or _File(rows, Schema(row, keys, arrow=rows.arrow))
                task = file.schema.parse(row)
                file.observe(number, task)
                sources = file.schema.find_images(row)
                images = [image_sources.checked(source, rows, keys) for source in sources]
                size = self._describe(task, images)
            except RowError as error:
                problem, may_skip = f"{rows.place(number)}: {error}", isinstance(error, UnreadableAnswer)
                if not (may_skip and keys.skip_unreadable):
                    remedy = " To leave such rows out, set task.unreadable_answers=skip." if may_skip else ""
                    raise ConfigError(problem + remedy) from None
                skipped, first_skipped = skipped + 1, first_skipped or problem
                continue
            if size + len(task.answer) > MAX_ROW_CHARACTERS:
                raise too_large(rows.place(number))
            pairs = zip(images, sources, strict=True)
            block.append((number, row, *((i.digest, None if image_sources.is_local(s) else i.data) for i, s in pairs)))
            held += sum(len(image.data) for image in images)
            if len(block) == BLOCK_ROWS or held > BLOCK_IMAGE_BYTES:
                self._write(file, block)
                block, held = [], 0
        if block:
            self._write(file, block)
        if skipped:
            share = f"{skipped:,} of {len(self) - before + skipped:,}"
            self.notes.append(f"{share} rows were skipped for their answers. The first is {first_skipped}")
        if file:
            self._conclude(file)
        else:
            self.notes.append(f"{rows.name} has no rows.")

    def _conclude(self, file: _File) -> None:
        """How the golds are read is known only at a file's end. Unless it is the plainest way, it is in the digest."""
        rows, choices = file.rows, file.choices
        if self._has_plain_rows if file.schema.replies else self.reply_columns:
            raise ConfigError(f"{rows.name}: of this source's files, only some have replies. Make two sources of them.")
        self._has_plain_rows = not file.schema.replies
        self.reply_columns += filter(None, [file.schema.replies])
        if file.schema.keys.wants_answer and not (file.schema.answers or file.schema.replies):
            self.notes.append(
                f"{rows.name}: found no answer column, so trace.task.answer is empty. See task.answer_key."
            )
        if ambiguity := choices.ambiguity():
            raise ConfigError(f"{rows.name}: {ambiguity}")
        if gold := file.decimals.ambiguity():
            raise ConfigError(
                f"{rows.place(gold[0])}: the file does not show whether the decimal mark of the answer "
                f"{gold[1]!r} is a comma or a point. Set task.decimal_comma to true or false."
            )
        if choices.used and choices.chosen != "text" and not choices.given:
            self.notes.append(f"{rows.name}: each answer was read as its option's {READINGS[choices.chosen]}.")
        if choices.used and choices.chosen != choices.fitting[0]:
            self._rows.update(choices.chosen.encode())
        if file.decimals.comma:
            self.notes.append(f"{rows.name}: answers such as {file.decimals.comma[1]!r} have a decimal comma.")
        if file.has_decimal_comma:
            self._rows.update(b"decimal comma")

    @property
    def prompt_digests(self) -> NDArray[np.int64]:
        """Equal for equal prompts."""
        return self._fact(0)

    @property
    def answer_digests(self) -> NDArray[np.int64]:
        return self._fact(1)

    def first_of_each_answer(self) -> list[int]:
        return np.sort(np.unique(self.answer_digests, return_index=True)[1]).tolist()

    @property
    def prompt_bytes(self) -> NDArray[np.int64]:
        """With the row's replies, if it has any."""
        return self._fact(2)

    def fingerprint(self) -> str:
        """Checkpoints hold it, so the same data must give the same one in every release."""
        digests = np.concatenate([self.prompt_digests, self.answer_digests]).astype("<i8")
        return xxh3_64(digests.tobytes() + self._rows.digest()).hexdigest()

    def select(self, indices: Any) -> "TaskTable":
        """A view of these rows."""
        view = copy.copy(self)
        view._chosen = (np.arange(len(self)) if self._chosen is None else self._chosen)[indices]
        return view

    def __len__(self) -> int:
        return self._starts[-1] if self._chosen is None else len(self._chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(Task.__eq__, self, other))

    def __repr__(self) -> str:
        return f"<{len(self):,} tasks>"

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "TaskTable": ...
    def __getitem__(self, index: int | slice) -> "Task | TaskTable":
        if isinstance(index, slice):
            return self.select(index)
        row = range(len(self))[index] if self._chosen is None else int(self._chosen[index])
        block = bisect.bisect_right(self._starts, row) - 1
        file, *extent = self._blocks[block]
        if self._cached[0] != block:
            self._cached = block, self._store.read(*extent)
        item = self._cached[1][row - self._starts[block]]
        return file.task(*item) if file else item

    def _fact(self, column: int) -> NDArray[np.int64]:
        values = np.frombuffer(self._facts[column::3], dtype=np.int64)
        return values if self._chosen is None else values[self._chosen]

    def _describe(self, task: Task, images: Sequence[Image]) -> int:
        messages = task.messages
        text = "\n".join([*(f"{message['role']}\n{message['content']}" for message in messages), *task.options])
        if task.tools or any("tool_calls" in message for message in messages):
            text += json.dumps([task.tools, [message.get("tool_calls") for message in messages]], default=str)
        if images:
            if (marks := sum(message["content"].count(MARKER) for message in messages)) not in (0, len(images)):
                raise RowError(f"the prompt has {marks} places for an image ({MARKER}), and the row has {len(images)}.")
            text += "".join(image.digest for image in images)
            self.most_images = max(self.most_images, len(images))
        elif MARKER in text:
            self.empty_places += 1
        try:
            prompt = text.encode()
        except UnicodeEncodeError:
            raise RowError("the prompt holds half of a surrogate pair, which is not text.") from None
        gold = xxh3_64_intdigest(task.answer.encode(errors="surrogatepass"), seed=bool(task.options))
        replies = _replies_text(task)
        self._facts.extend((xxh3_64_intdigest(prompt), gold, len(prompt) + len(replies)))
        return len(text) + len(replies)

    def _write(self, file: _File | None, block: list[Any]) -> None:
        pickler = pickle.Pickler(buffer := io.BytesIO(), 5)
        pickler.fast = file is not None  # without a memo, equal rows give equal bytes
        pickler.dump(block)
        if file:
            self._rows.update(buffer.getvalue())
        self._blocks.append((file, *self._store.write(buffer.getvalue())))
        self._starts.append(self._starts[-1] + len(block))


def _replies_text(task: Task) -> bytes:
    try:
        replies = task.replies if isinstance(task, RepliedTask) else ()
        return json.dumps(replies, ensure_ascii=False, default=str).encode() if replies else b""
    except UnicodeEncodeError:
        raise RowError("a reply holds half of a surrogate pair, which is not text.") from None


def _check_generated(task: Task, needs_answer: bool) -> None:
    messages, answer, options = task.messages, task.answer, task.options
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise RowError(f'messages is {messages!r:.60}. Pass a list such as [{{"role": "user", "content": "Why?"}}].')
    if not isinstance(answer, str):
        raise RowError(f'the answer {answer!r:.60} is not text. Pass str(answer), or "" if no reward needs one.')
    if isinstance(task, RepliedTask) and not answer.strip():
        raise RowError("its answer is empty, so there is no reply to train on.")
    if not isinstance(task.info, Mapping):
        raise RowError(f"info is {task.info!r:.60}. Pass a dict, and give the arguments after `answer` by keyword.")
    if not (isinstance(options, list | tuple) and len(options) <= 26 and all(isinstance(x, str) for x in options)):
        raise RowError(f'options is {options!r:.60}. Pass a tuple of up to 26 texts, such as ("red", "blue").')
    if options and (answer or needs_answer) and answer not in options:
        remedy = "Pass the right option's text, not its letter or index."
        raise RowError(f"the answer {answer!r:.60} is none of the options {options!r:.120}. {remedy}")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


class _Store:
    """Its file is nameless and this process's alone, so nobody else can choose what is unpickled from it."""

    def __init__(self) -> None:
        import pyarrow

        self.codec = pyarrow.Codec("lz4")
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def write(self, data: bytes) -> tuple[int, int, int]:
        offset = self.file.seek(0, 2)
        return offset, self.file.write(self.codec.compress(data, asbytes=True)), len(data)

    def read(self, offset: int, stored: int, size: int) -> list[Any]:
        self.file.seek(offset)
        return pickle.loads(self.codec.decompress(self.file.read(stored), size, asbytes=True))
