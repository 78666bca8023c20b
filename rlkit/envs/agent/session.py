"""One episode's requests as turns of its chat, with each history that comes back matched to what was sampled."""

import ast
import asyncio
import hashlib
import json
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from rlkit.core.errors import ConfigError
from rlkit.core.protocols import Completion
from rlkit.core.trace import Message, StopReason
from rlkit.data.extraction import outside_thinking, with_opening
from rlkit.envs.agent.protocol import ChatRequest, Refusal, completion
from rlkit.envs.chat import Chat, Episode, EpisodeOver
from rlkit.envs.formats import Reading, as_message, manual
from rlkit.envs.turns import Transcript, Turn, transcribe


class Session:
    """The limits on turns and sampled tokens are for all of its requests together."""

    def __init__(self, chat: Chat) -> None:
        self.chat, self.episode, self.loop = chat, chat.episode, asyncio.get_running_loop()
        self.over = self.loop.create_future()  # done once no further request can be answered
        self.waiting = 0
        self._requests = 0
        self._sampled: dict[bytes, Turn] = {}  # by the meaning of the history that ends with it

    async def complete(self, request: ChatRequest) -> dict[str, Any]:
        episode = self.episode
        left = episode.max_tokens - sum(len(turn.completion.tokens) for turn in episode.turns)
        if episode.closed or left < 1 or len(episode.turns) + self.waiting >= episode.config.max_turns:
            episode.limit = "length" if left < 1 else "turns"
            self._end()
        self._requests, self.waiting = self._requests + 1, self.waiting + 1
        history, turns = b"", []
        for message in request.messages:
            turns.append(self._sampled.get(history := _followed(history, message)))
        try:
            chat = _RequestChat(episode, request, turns, self._requests, left)
            await chat.reply()
        except ConfigError as error:
            raise Refusal(str(error), param="messages") from None
        except EpisodeOver:
            self._end()
        finally:
            self.waiting -= 1
        turn, reading = episode.turns[-1], chat.reading()
        self.chat.messages, episode.limit = chat.messages, None if not self.over.done() else episode.limit
        episode.called[id(turn.message)], episode.calls = reading.calls, episode.calls + len(reading.calls)
        for content in (reading.content, "") if reading.calls else (reading.content,):  # clients may drop it
            said = {"role": "assistant", "content": content, "tool_calls": reading.calls}
            self._sampled[_followed(history, said)] = turn
        is_whole = turn.completion.stopped or turn.ended_by_text
        return completion(request, *reading, is_whole, (len(turn.context.tokens), len(turn.completion.tokens)))

    def _end(self) -> NoReturn:
        if not self.over.done():
            self.over.set_result(None)
        raise Refusal("The episode has ended.", "episode_over")


class _RequestChat(Chat):
    """A fork for one reply. `turns` has, for each of the request's messages, the turn that sampled it."""

    def __init__(self, episode: Episode, request: ChatRequest, turns: list[Turn | None], number: int, left: int):
        super().__init__(episode)
        self._request, self._line, self._tools, self._left = request, (number,), request.tools, left
        self._is_plain = self._config.toolbox.format == "plain"
        described = (manual(request.tools) if request.tools else "") if self._is_plain else None
        self._renderer = self._config.renderer.with_tools(request.tools, described)
        self._own = [turn.message for turn in turns if turn]
        pairs = zip(request.messages, turns, strict=True)
        messages = [dict(turn.message) if turn else self._written(message) for message, turn in pairs]
        self.messages = self._renderer.prompt_template.with_manual(messages)
        unsampled = next((place for place, turn in enumerate(turns) if turn), len(turns))
        self._opening = unsampled + len(self.messages) - len(messages)

    def reading(self) -> Reading:
        """As the client gets it. A call that cannot be read, or is in a truncated reply, stays text."""
        turn = self._episode.turns[-1]
        text = turn.message["content"]
        text = text[: min((at for stop in self._request.stop if (at := text.find(stop)) >= 0), default=None)]
        reading = self._read(turn.context, text)
        is_whole = turn.completion.stopped or turn.ended_by_text
        if is_whole and (calls := [call for call in reading.calls if not isinstance(call, str)]):
            return reading._replace(calls=list(calls[: self._request.max_calls]))
        return Reading(reading.reasoning, outside_thinking(with_opening(turn.context.text, text)).strip(), [])

    def _written(self, message: Message) -> Message:
        """One that the agent wrote or edited."""
        if message["role"] == "tool":
            return message | {"content": self._renderer.shortened(message["content"], self._config.max_tool_tokens)}
        if "tool_calls" not in message:
            return message
        calls = [(name, _arguments(given)) for name, given in message["tool_calls"]]
        if not self._is_plain:
            return as_message(Reading("", message["content"], list(calls)))
        lines = [f"{name}({', '.join(f'{key}={value!r}' for key, value in own.items())})" for name, own in calls]
        unsaid = [line for line in lines if line.partition("(")[0] + "(" not in message["content"]]
        return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *unsaid]))}

    def _transcript(self, history: list[Message]) -> Transcript:
        given = [message for message in history[: self._opening] if message["role"] != "tool"]
        return transcribe(self._renderer, history, given, self._episode.turns)

    def _tokens_left(self) -> int:
        return min(self._left, self._request.max_tokens or self._left)

    def _cut(self, completion: Completion) -> tuple[Completion, bool]:
        """After the token that completes a stop string, as if sampling had ended there."""

        def has_stopped(length: int) -> bool:
            text = self._renderer.decode(completion.tokens[:length])
            return any(stop in text for stop in self._request.stop)

        said = len(completion.tokens) - completion.stopped
        if not (self._request.stop and has_stopped(said)):
            return completion, False
        end = bisect_left(range(said + 1), True, key=has_stopped)
        return replace(
            completion, tokens=completion.tokens[:end], logprobs=completion.logprobs[:end], stopped=False
        ), True

    def _end(self, limit: StopReason) -> NoReturn:
        """The agent may shorten its history and ask again."""
        self._episode.limit = limit
        reason = "The messages exceed this model's maximum context length. See rollout.max_observation_tokens."
        raise Refusal(reason, "context_length_exceeded", "messages")


def _followed(history: bytes, message: Message) -> bytes:
    """A digest of the history's meaning, after one more message. Clients write a reply's spaces and JSON anew."""
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    calls = [(name, _arguments(given)) for name, given in message.get("tool_calls", ())]
    return hashlib.sha256(history + json.dumps([message["role"], content, calls], sort_keys=True).encode()).digest()


def _arguments(given: Any) -> dict[str, Any]:
    """As JSON, or as Python prints a dict."""
    for parse in (lambda own: own, json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(found := parse(given or "{}"), dict):
                return json.loads(json.dumps(found, default=str))
    return {"input": given}
