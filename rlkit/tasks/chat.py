"""Between text and tokens. A prompt is encoded once; sampled ids are decoded for reading, and never encoded again."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlkit.core.errors import ConfigError
from rlkit.core.protocols import Completion
from rlkit.core.trace import Branch, Message, Task, Tokens, Trace
from rlkit.tasks.wording import Wording

_STAND_IN = "\U000f0000"  # a private-use character, which marks a place in the text while the template runs
_SPOKEN = ("<think>", "</think>", "<answer>", "</answer>")  # rewards look for these, special tokens or not


@dataclass(frozen=True, eq=False)
class Prompt:
    task: Task
    text: str
    tokens: Tokens
    instruction: str | None = None  # one that was added to it


class Chat:
    """Renders tasks with the tokenizer's chat template, or as raw text if it has none or is asked to."""

    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any], wording: Wording | None = None, *, raw: bool = False
    ) -> None:
        self.tokenizer, self.template_kwargs = tokenizer, template_kwargs
        self.wording = wording or Wording()
        self.raw = raw or not tokenizer.chat_template
        special = {index: t.content for index, t in tokenizer.added_tokens_decoder.items() if t.special}
        longest_first = sorted(special.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, [*longest_first, _STAND_IN])))
        self._unspoken = {index for index, text in special.items() if text not in _SPOKEN}
        self._size = len(tokenizer)

    def prompt(self, given: Task) -> Prompt:
        task, instruction = self.wording.apply(given)
        try:
            text, tokens = self.encode(task.messages, reply_follows=True)
        except ConfigError as error:
            raise ConfigError(f"{task.place}: {error}") from None
        # Only its end, since a template may trim a message.
        if task.messages[-1]["content"].strip()[-50:] not in text:
            raise ConfigError(
                f"{task.place}: the model's chat template leaves the question out of the prompt, which is "
                f"{text!r:.200}. Check the messages' roles, or set task.raw_prompts=true."
            )
        return Prompt(task, text, np.array(tokens, dtype=np.int32), instruction)

    def encode(self, messages: list[Message], *, reply_follows: bool) -> tuple[str, list[int]]:
        if not self.raw:
            return self._templated(messages, reply_follows)
        text = "\n\n".join(message["content"] for message in messages)
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        # A raw prompt may have been rendered beforehand, so its special tokens count. A model's reply makes none.
        return text, self.tokenizer.encode(text, add_special_tokens=not has_bos, split_special_tokens=not reply_follows)

    def _templated(self, given: list[Message], reply_follows: bool) -> tuple[str, list[int]]:
        """Only the template makes special tokens, BOS included. One that a message spells out stays text."""
        spelled: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return f"{_STAND_IN}{len(spelled) - 1}{_STAND_IN}"

        messages = [{**m, "content": self._special.sub(set_aside, m["content"])} for m in given]
        try:
            rendered = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=reply_follows, **self.template_kwargs
            )
        except Exception as error:  # a template can raise anything
            raise ConfigError(f"the chat template refused the messages {given!r:.200}: {error}") from error
        pieces = [spelled[int(piece)] if i % 2 else piece for i, piece in enumerate(rendered.split(_STAND_IN))]
        tokens = [
            token
            for i, piece in enumerate(pieces)
            for token in self.tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=bool(i % 2))
        ]
        return "".join(pieces), tokens

    def trace(self, prompt: Prompt, completion: Completion) -> Trace:
        said = completion.tokens[:-1] if completion.stopped else completion.tokens
        # An output layer may be wider than the tokenizer. Such an id is trained on like any other, and has no text.
        response = self.tokenizer.decode([t for t in said.tolist() if t < self._size and t not in self._unspoken])
        return Trace(
            task=prompt.task,
            prompt=prompt.text,
            messages=[*prompt.task.messages, {"role": "assistant", "content": response}],
            response=response,
            branches=[Branch.reply(prompt.tokens, completion.tokens, completion.logprobs)],
            stop="done" if completion.stopped else "length",
        )
