"""What is put around a task's own text: a template, its options, an instruction and a system prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from string import ascii_uppercase

from rlkit.core.errors import ConfigError
from rlkit.core.trace import Message, Task
from rlkit.data.readers.rows import canonical

# "Answer:" counts where it is quoted, has a placeholder or opens a line, and "A:" where the reply follows it.
_ASKS_FOR_A_FORMAT = re.compile(
    r"""\\boxed|####|<answer>|["'`*](?:final )?answer:|answer: ?[$<\[{]|(?<![^\n])answer:|\b(?:answer|(?-i:A)):\s*\Z""",
    re.IGNORECASE,
)
_FIELD = re.compile(r"\{(\w+)\}")
AUTO = "auto"


def template_fields(template: str | None) -> frozenset[str]:
    """The columns that a prompt template names."""
    return frozenset(map(canonical, _FIELD.findall(template or ""))) - {"prompt"}


def asks_for_a_format(text: str) -> bool:
    return bool(_ASKS_FOR_A_FORMAT.search(text))


@dataclass(frozen=True)
class PromptTemplate:
    system_prompt: str | None = None
    template: str | None = None
    instruction: str | None = None  # text, or AUTO for the one that the rewards need
    needed_instruction: Callable[[Task], str | None] = lambda task: None
    manual: str | None = None  # of the tools, for the system prompt
    has_system: bool = True  # the chat template has that role

    def __post_init__(self) -> None:
        if self.template is not None and "{prompt}" not in self.template:
            raise ConfigError("task.prompt_template must contain {prompt}, which stands for the question.")

    def apply(self, task: Task) -> tuple[Task, str | None]:
        """The task as the model is given it, and the instruction that was added, if any."""
        *earlier, last = task.messages
        if self.system_prompt and not any(message["role"] == "system" for message in earlier):
            earlier = [{"role": "system", "content": self.system_prompt}, *earlier]
        options = "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, task.options, strict=False))
        question = f"{last['content']}\n\n{options}" if options else last["content"]
        added = self.instruction
        if added == AUTO:
            texts = [*(message["content"] for message in earlier), question, self.template or ""]
            added = None if any(map(asks_for_a_format, texts)) else self.needed_instruction(task)
        question = f"{question}\n\n{added}" if added else question
        if self.template:
            # One pass, so that braces in the question are not read again; other braces, as in \boxed{}, stay.
            fields = {**{canonical(key): value for key, value in task.info.items()}, "prompt": question}
            question = _FIELD.sub(lambda field: str(fields.get(canonical(field[1]), field[0])), self.template)
        return replace(task, messages=self.with_manual([*earlier, {**last, "content": question}])), added

    def with_manual(self, messages: list[Message]) -> list[Message]:
        first, *rest = messages
        if not self.manual:
            return messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{self.manual}"}, *rest]
        if self.has_system:
            return [{"role": "system", "content": self.manual}, *messages]
        return [{**first, "content": f"{self.manual}\n\n{first['content']}"}, *rest]
