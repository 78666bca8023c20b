"""The replies that rows hold, for learning from a data set: one to imitate, or a chosen and a rejected one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rlkit.core.trace import Message, Task
from rlkit.data import columns
from rlkit.data.answers import UnreadableAnswer, as_text
from rlkit.data.columns import ABSENT, ReadOptions, find, is_filled, read_cell
from rlkit.data.messages import read_chat, read_messages
from rlkit.data.readers.rows import Row, RowError, canonical, embedded


@dataclass(frozen=True)
class RepliedTask(Task):
    """A task with the data's own replies. Each goes on from `messages`, and begins and ends with the assistant."""

    replies: tuple[list[Message], ...] = ()
    is_whole_chat: bool = False  # so the assistant's turns within `messages` are trained on too


class Conversation(NamedTuple):
    prompt: list[Message]
    replies: tuple[list[Message], ...]
    is_whole_chat: bool = False


@dataclass(frozen=True)
class ReplyColumns:
    """With no `names`, the prompt's column holds the whole chat. With no `prompt`, each of a pair does."""

    prompt: str | None
    names: tuple[str, ...]
    from_answers: bool = False  # the rows have only a gold answer, which serves as the reply

    @classmethod
    def of(cls, row: Row, prompts: list[str], keys: ReadOptions) -> "ReplyColumns | None":
        """By a file's first row, whose prompt may be in any of `prompts`. None if it has no replies, and needs none."""
        found = cls._pair(row, prompts, keys) if keys.replies == 2 else cls._single(row, prompts, keys)
        if found or not keys.needs_replies:
            return found
        listed = ", ".join(columns.names_in(row))
        if keys.replies == 2:
            raise RowError(f"preference data needs the columns 'chosen' and 'rejected', and this has {listed}.")
        if _is_a_pair(row):
            raise RowError(
                "it is a preference pair. Use algorithm=dpo, or imitate one with task.completion_key=chosen."
            )
        raise RowError(
            f"found no reply to train on among the columns ({listed}). End the messages with the assistant's, or set "
            "task.completion_key. To train on a teacher's replies instead, add +models.teacher.path=PATH."
        )

    @classmethod
    def _pair(cls, row: Row, prompts: list[str], keys: ReadOptions) -> "ReplyColumns | None":
        if not _is_a_pair(row):
            return None
        if _holds_its_prompt(row, "chosen"):
            return cls(None, columns.PAIR)
        if not (prompts or keys.prompt_key):
            raise RowError(
                "'chosen' and 'rejected' have no prompt beside them. Move what they share to a column 'prompt'."
            )
        return cls(_prompt(row, prompts, keys), columns.PAIR)

    @classmethod
    def _single(cls, row: Row, prompts: list[str], keys: ReadOptions) -> "ReplyColumns | None":
        if keys.completion_key:
            name = columns.require(row, keys.completion_key, "completion_key")
            return cls(name, ()) if _holds_its_prompt(row, name) else cls(_prompt(row, prompts, keys), (name,))
        if not (prompts or keys.prompt_key) and _is_a_pair(row):
            return None
        if not (prompts or keys.prompt_key) and list(row) == ["text"]:
            raise RowError(
                "plain 'text' does not show which part is the reply. Split it into 'prompt' and 'completion'."
            )
        chat = read_cell(row, prompt := _prompt(row, prompts, keys), read_chat)
        completions = columns.present(row, columns.COMPLETIONS, prompt)
        answers = columns.present(row, columns.ANSWERS, prompt)
        if keys.answer_key:
            answers = [columns.require(row, keys.answer_key, "answer_key")]
        is_a_chat = canonical(prompt) in columns.CHATS  # by its name; any other may be only a prompt with a history
        if chat[-1]["role"] == "assistant":
            if not completions or (is_a_chat and completions != ["completion"]):
                return cls(prompt, ())
            raise RowError(
                f"'{prompt}' ends with the assistant's message, and there is also '{completions[0]}'. Join the two, or "
                f"train on the first alone with task.completion_key={prompt}."
            )
        has_no_other = not (completions or answers or _is_a_pair(row))
        if is_a_chat and has_no_other and any(message["role"] == "assistant" for message in chat):
            return cls(prompt, ())
        names = completions or (answers if keys.answers_are_replies else [])
        if len(names) > 1:
            raise RowError(f"the reply could be in '{names[0]}' or '{names[1]}'. Choose with task.completion_key.")
        return cls(prompt, (names[0],), from_answers=not completions) if names else None

    def read(self, row: Row, *, arrow: bool) -> Conversation:
        if self.prompt is None:
            chosen, rejected = (read_cell(row, name, read_chat, UnreadableAnswer) for name in self.names)
            opening = read_cell(row, "prompt", read_chat) if _as_messages(find(row, "prompt")) else []
            opening = [] if opening[-1:] and opening[-1] in chosen else opening  # the chats usually repeat it
            return _forked(opening + chosen, opening + rejected)
        if not self.names:
            return _whole(read_cell(row, self.prompt, read_chat))
        if find(row, "label") is False and self.names == ("completion",):  # as KTO's data has it
            raise UnreadableAnswer("its label is false, which marks a completion that is not to be imitated.")
        replies = tuple(_reply(row, name, arrow) for name in self.names)
        return Conversation([*_history(row), *read_cell(row, self.prompt, read_messages)], replies)


def _is_a_pair(row: Row) -> bool:
    return all(find(row, name) is not ABSENT for name in columns.PAIR)


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    turns = embedded(find(row, "history"))
    if not (isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)):
        return []
    roles = ("user", "assistant")
    return read_chat(
        [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    )


def _prompt(row: Row, candidates: list[str], keys: ReadOptions) -> str:
    return columns.choose(row, "prompt", keys.prompt_key, candidates)[0]


def _holds_its_prompt(row: Row, name: str) -> bool:
    """Whether the column is a chat from its beginning, and not only a reply."""
    cell = _as_messages(find(row, name))
    return bool(cell) and read_cell({name: cell}, name, read_chat)[0]["role"] != "assistant"


def _as_messages(cell: Any) -> list[Any] | None:
    """A reply may well be JSON itself, so text is taken for messages only if they have roles."""
    listed = [cell] if isinstance(cell, dict) else embedded(cell)
    is_chat = isinstance(listed, list) and listed and isinstance(listed[0], dict)
    if is_chat and (listed[0].keys() >= {"from", "value"} or ("role" in listed[0] and "content" in listed[0])):
        return listed
    return listed if is_chat and "role" in listed[0] and not isinstance(cell, str) else None


def _reply(row: Row, name: str, arrow: bool) -> list[Message]:
    cell = find(row, name)
    if name == "rejected" and isinstance(cell, str) and not is_filled(cell):  # saying nothing is a worse reply
        return [{"role": "assistant", "content": cell}]

    def convert(cell: Any) -> list[Message]:
        if not (listed := _as_messages(cell)):
            return [{"role": "assistant", "content": cell if isinstance(cell, str) else as_text(cell, arrow=arrow)}]
        if (chat := read_chat(listed))[0]["role"] != "assistant":
            raise RowError("must begin with the assistant's message, as it does in the first row.")
        return _up_to_the_last_reply(chat)

    return read_cell(row, name, convert, UnreadableAnswer)


def _whole(chat: list[Message]) -> Conversation:
    """The prompt ends with the last user's message, as that of a sampled episode would."""
    chat = _up_to_the_last_reply(chat)
    questions = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if not questions:
        raise RowError("the chat has no user's message before the assistant's.")
    if not (is_filled(chat[-1]["content"]) or chat[-1].get("tool_calls")):
        raise UnreadableAnswer("the assistant's last message is empty.")
    if all(message.get("weight") == 0 for message in chat if message["role"] == "assistant"):
        raise UnreadableAnswer("every message of the assistant's has a weight of 0.")
    first = next(index for index in range(questions[-1], len(chat)) if chat[index]["role"] == "assistant")
    return Conversation(chat[:first], (chat[first:],), is_whole_chat=True)


def _forked(chosen: list[Message], rejected: list[Message]) -> Conversation:
    """Two chats, whose prompt is what they have in common."""
    chosen, rejected = _up_to_the_last_reply(chosen), _up_to_the_last_reply(rejected)
    last = min(len(chosen), len(rejected)) - 1
    fork = next((index for index in range(last) if chosen[index] != rejected[index]), last)
    if not fork or chosen[fork]["role"] != "assistant" or rejected[fork]["role"] != "assistant":
        raise RowError("'chosen' and 'rejected' must be the same chat up to a message of the assistant's.")
    return Conversation(chosen[:fork], (chosen[fork:], rejected[fork:]))


def _up_to_the_last_reply(chat: list[Message]) -> list[Message]:
    """Nothing after it is trained on, or bears on what is."""
    turns = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    if not turns:
        raise UnreadableAnswer("the chat has no message of the assistant's to train on.")
    return chat[: turns[-1] + 1]
