"""A data set's reply as a trace, with the tokens that the model would have had if it had sampled that reply.

Each turn's context is built as an episode's is. So under a template that rewrites history, a turn opens a new branch.
"""

import copy
import re
from dataclasses import dataclass

import numpy as np

from rlkit.core.errors import ConfigError
from rlkit.core.protocols import Completion
from rlkit.core.trace import Branch, Group, Message, Tokens, Trace
from rlkit.data.extraction import with_opening
from rlkit.data.messages import tool_name
from rlkit.data.replies import RepliedTask
from rlkit.data.templating.rendering import Prompt, Renderer
from rlkit.envs.turns import Transcript, Turn, branches_of, transcribe

_REASONING = ("reasoning_content", "reasoning", "thinking")  # the keys under which templates look for it
_MARK = "rlkit9reply"
_THINKING = re.compile(r"\A\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Demonstrator:
    renderer: Renderer
    stop_ids: frozenset[int]

    def traces(self, prompt: Prompt) -> Group:
        """One for each of the task's replies."""
        task, renderer = prompt.task, self.renderer.for_task(prompt.task)
        assert isinstance(task, RepliedTask)
        try:
            return [self._trace(renderer, prompt, task, reply) for reply in task.replies]
        except ConfigError as error:
            raise ConfigError(f"{task.place}: {error}") from None

    def _trace(self, renderer: Renderer, prompt: Prompt, task: RepliedTask, reply: list[Message]) -> Trace:
        messages = [dict(message) for message in (*task.messages, *reply)]
        first_question = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        first = first_question + 1 if task.is_whole_chat else len(task.messages)
        trained = [
            index
            for index in range(first, len(messages))
            if messages[index]["role"] == "assistant" and messages[index].get("weight") != 0
        ]
        if not trained:
            raise ConfigError("every message of the assistant's has a weight of 0, so there is nothing to train on.")
        if renderer.raw:
            branches = [self._raw(prompt, reply, len(trained))]
        else:
            branches = branches_of(self._turns(renderer, prompt, messages, trained))
        response = reply[-1]["content"]
        return Trace(
            task, prompt.text, messages, response, branches, "done", "data", turns=len(trained), source=prompt.source
        )

    def _raw(self, prompt: Prompt, reply: list[Message], turns: int) -> Branch:
        tokenizer = self.renderer.tokenizer
        if turns > 1 or len(reply) > 1 or reply[0].get("tool_calls"):
            raise ConfigError("several turns, or a tool call, need a chat template and task.raw_prompts=false.")
        tokens = self.renderer.tokenise([prompt.text + reply[0]["content"]], len(prompt.text))[0]
        if (ended := self._up_to_a_stop(tokens)) is None:
            if tokenizer.eos_token_id is None:
                raise ConfigError("the tokenizer has no EOS token to end the reply with.")
            ended = np.append(tokens, tokenizer.eos_token_id)
        elif self.renderer.decode(tokens[len(ended) :]).strip():
            raise ConfigError(f"the reply goes on after the stop token {self.renderer.decode(ended[-1:])!r}.")
        return Branch.reply(prompt.tokens, ended, np.zeros(len(ended)))

    def _turns(self, renderer: Renderer, prompt: Prompt, messages: list[Message], trained: list[int]) -> list[Turn]:
        turns: list[Turn] = []
        given = messages[: trained[0]]
        for number, index in enumerate(trained):
            history = messages[:index]
            if index == len(prompt.task.messages) and not turns:
                context = Transcript.of(prompt.text, prompt.tokens, tuple(history), images=prompt.images)
            else:
                context = transcribe(renderer, history, given, turns, prompt.task.images)
            observations = {i for i in range(len(given), index) if messages[i]["role"] != "assistant"}
            tokens = self._said(renderer, context.text, history, observations, messages[index])
            completion = Completion(tokens, np.zeros(len(tokens), np.float32), stopped=True)
            turns.append(Turn(((), number), turns[-1] if turns else None, context, completion, messages[index], 0))
        return turns

    def _said(
        self, renderer: Renderer, context: str, history: list[Message], observations: set[int], message: Message
    ) -> Tokens:
        """The tokens that follow the context, up to the one that ends the turn."""

        def rendered(*messages: Message) -> list[str]:
            return renderer.render([*history, *messages], observations, reply_follows=False)

        def ended(pieces: list[str], start: int) -> tuple[Tokens, str] | None:
            tokens, _, ends = renderer.tokenise(pieces, start)
            said = self._up_to_a_stop(tokens)
            return None if said is None else (said, "".join(pieces)[start : ends[len(said) - 1]])

        reasoning, answer = _reasoning_and_answer(message)
        # Templates differ in where they look for reasoning that the data gives apart from the content.
        is_apart = any(message.get(key) for key in _REASONING)
        written = {**message, **dict.fromkeys(_REASONING, reasoning)} if is_apart else message
        pieces, start, lead = rendered(written), len(context), ""
        text = "".join(pieces)
        if not (text.startswith(context) and _shows(text[start:], reasoning)):
            # The template writes a finished turn in another way than it opens one. Take what follows its reasoning.
            lead = _thinking_as_sampled(context, reasoning)
            before = "".join(rendered({"role": "assistant", "content": _MARK})).partition(_MARK)[0]
            pieces, start = rendered(written := answer), len(before)
            if not "".join(pieces).startswith(before):
                raise ConfigError("the model's chat template writes this reply in a way that the model cannot sample.")
        said = ended(pieces, start)
        if said is None:  # GLM ends a turn by opening the next one
            following = {"role": "tool" if message.get("tool_calls") else "user", "content": _MARK}
            said = ended(rendered(written, following), start)
        if said is None:
            raise ConfigError("the model's chat template ends a reply with no stop token. Set model.stop_tokens.")
        _check_nothing_is_left_out(said[1], answer)
        return np.concatenate([_encoded(renderer, lead), said[0]]) if lead else said[0]

    def _up_to_a_stop(self, tokens: Tokens) -> Tokens | None:
        stops = [place for place, token in enumerate(tokens.tolist()) if token in self.stop_ids]
        return tokens[: stops[0] + 1] if stops else None


def _reasoning_and_answer(message: Message) -> tuple[str, Message]:
    """The reasoning may have a key of its own, or open the content."""
    answer = {key: value for key, value in message.items() if key not in _REASONING}
    if apart := next((message[key] for key in _REASONING if message.get(key)), None):
        return str(apart), answer
    if within := _THINKING.match(message["content"]):
        return within[1].strip(), {**answer, "content": message["content"][within.end() :]}
    return "", answer


def _thinking_as_sampled(context: str, reasoning: str) -> str:
    opening = with_opening(context, "")
    if opening == "<think>":
        return f"{reasoning}\n</think>\n\n" if reasoning else "</think>"
    if opening or (reasoning and context.rstrip().endswith(("</think>", "<channel|>"))):
        raise ConfigError(
            f"the reply has {'' if reasoning else 'no '}reasoning, and the model's chat template has thinking turned "
            f"{'on' if opening else 'off'}. Set model.chat_template_kwargs.enable_thinking={str(not opening).lower()}."
        )
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""


def _encoded(renderer: Renderer, thinking: str) -> Tokens:
    """As the content of a reply, in which the tags are tokens and any other special token stays text."""
    alone = copy.copy(renderer)
    alone.template_kwargs = {"chat_template": "{{ messages[0].content }}"}
    alone.expander = None
    return alone.tokenise(alone.render([{"role": "assistant", "content": thinking}]), 0)[0]


def _shows(text: str, part: str) -> bool:
    """By one word, since a template may trim or indent."""
    return max(part.split(), key=len, default="") in text


def _check_nothing_is_left_out(said: str, answer: Message) -> None:
    calls = answer.get("tool_calls", ())
    if any(str(tool_name(call)) not in said for call in calls):
        raise ConfigError("a reply has tool calls, and the model has no chat template that shows them.")
    if not calls and answer["content"].strip()[-20:] not in said:
        raise ConfigError(f"the model's chat template or a stop token cuts the reply short, to {said!r:.200}.")
