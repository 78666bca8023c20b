"""Between text and tokens. A prompt is encoded once; sampled ids are decoded for reading, and never encoded again."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.core.errors import ConfigError
from rlkit.core.protocols import Completion
from rlkit.core.trace import Branch, Task, Tokens, Trace

_STAND_IN = "\U000f0000"  # a private-use character, which marks a place in the text while the template runs


@dataclass(frozen=True, eq=False)
class Prompt:
    task: Task
    text: str
    tokens: Tokens


class Chat:
    """Renders tasks with the tokenizer's chat template, or as raw text if it has none."""

    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = template_kwargs
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*sorted(special, key=len, reverse=True), _STAND_IN])))

    @property
    def raw(self) -> bool:
        return not self.tokenizer.chat_template

    def prompt(self, task: Task) -> Prompt:
        if self.raw:
            text = "\n\n".join(message["content"] for message in task.messages)
            has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            tokens = self.tokenizer.encode(text, add_special_tokens=not has_bos)
        else:
            text, tokens = self._templated(task)
        return Prompt(task, text, np.array(tokens, dtype=np.int32))

    def _templated(self, task: Task) -> tuple[str, list[int]]:
        """Only the template makes special tokens, BOS included. One that a message spells out stays text."""
        spelled: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return f"{_STAND_IN}{len(spelled) - 1}{_STAND_IN}"

        messages = [{**m, "content": self._special.sub(set_aside, m["content"])} for m in task.messages]
        try:
            rendered = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.template_kwargs
            )
        except Exception as error:  # a template can raise anything
            raise ConfigError(
                f"The model's chat template refused the messages {task.messages!r:.300}: {error}"
            ) from error
        pieces = [spelled[int(piece)] if i % 2 else piece for i, piece in enumerate(rendered.split(_STAND_IN))]
        tokens = [
            token
            for i, piece in enumerate(pieces)
            for token in self.tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=bool(i % 2))
        ]
        return "".join(pieces), tokens

    def trace(self, prompt: Prompt, completion: Completion) -> Trace:
        said = completion.tokens[:-1] if completion.stopped else completion.tokens
        response = self.tokenizer.decode(said.tolist(), skip_special_tokens=True)
        return Trace(
            task=prompt.task,
            prompt=prompt.text,
            messages=[*prompt.task.messages, {"role": "assistant", "content": response}],
            response=response,
            branches=[Branch.reply(prompt.tokens, completion.tokens, completion.logprobs)],
            stop="done" if completion.stopped else "length",
        )
