"""One episode's requests as turns of its chat, with each history that comes back matched to what was sampled."""

import ast
import asyncio
import hashlib
import json
from bisect import bisect_left
from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn

from rlkit.core.errors import ConfigError
from rlkit.core.protocols import Completion
from rlkit.core.trace import Message, StopReason
from rlkit.data.extraction import outside_thinking, with_opening
from rlkit.envs.agent.protocol import ChatRequest, Refusal, completion
from rlkit.envs.chat import Chat, Episode, EpisodeOver
from rlkit.envs.formats import Reading, as_message, is_json, manual
from rlkit.envs.turns import Transcript, Turn, transcribe

TOO_LONG = "maximum context length"  # the words that clients look for


class Session:
    """The limits on turns and sampled tokens are for all of its requests together."""

    def __init__(self, chat: Chat) -> None:
        self.chat, self.episode, self.loop = chat, chat.episode, asyncio.get_running_loop()
        self.over = self.loop.create_future()  # done once no further request can be answered
        self.waiting = 0
        self._requests = 0
        self._opening: list[Message] = []  # what the agent wrote before it had any reply
        self._sampled: dict[tuple[bytes, str], Turn] = {}  # by the meaning of the history that ends with it, and a hint

    async def complete(self, request: ChatRequest) -> dict[str, Any]:
        episode = self.episode
        if episode.closed or not _tokens_left(episode) or len(episode.turns) + self.waiting >= episode.config.max_turns:
            episode.limit = "turns" if _tokens_left(episode) else "length"
            await self._end()
        self._requests, self.waiting = self._requests + 1, self.waiting + 1
        history, turns = b"", []
        for message, hint in zip(request.messages, request.hints, strict=True):
            history = _followed(history, message)
            turns.append(self._sampled.get((history, hint)) or self._sampled.get((history, "")))
        try:
            chat = _RequestChat(episode, request, turns, self._requests, self._opening)
            self._opening += [] if episode.turns else map(dict, chat.messages)
            await chat.reply()
        except ConfigError as error:
            raise Refusal(str(error), param="messages") from None
        except EpisodeOver:
            chat = None  # type: ignore[assignment]
        finally:
            self.waiting -= 1
        if not chat:
            await self._end()
        turn, reading = episode.turns[-1], chat.reading()
        self.chat.messages = chat.messages
        episode.called[id(turn.message)], episode.calls = reading.calls, episode.calls + len(reading.calls)
        response = completion(request, *reading, turn.is_whole, (len(turn.context.tokens), len(turn.completion.tokens)))
        ids = [call["id"] for call in response["choices"][0]["message"].get("tool_calls", ())]
        for content in (reading.content, "") if reading.calls else (reading.content,):  # clients may drop it
            meaning = _followed(history, {"role": "assistant", "content": content, "tool_calls": reading.calls})
            self._sampled |= {(meaning, hint): turn for hint in ("", reading.reasoning, *ids)}
        return response

    async def _end(self) -> NoReturn:
        """The requests that are within the limits get their replies first."""
        while self.waiting:
            await asyncio.sleep(0.05)
        if not self.over.done():
            self.over.set_result(None)
        raise Refusal("The episode has ended.", "episode_over")


class _RequestChat(Chat):
    """A fork for one reply. `turns` has, for each of the request's messages, the turn that sampled it."""

    def __init__(
        self, episode: Episode, request: ChatRequest, turns: list[Turn | None], number: int, opening: list[Message]
    ):
        super().__init__(episode)
        self._request, self._line, self._tools, self._opening = request, (number,), request.tools, opening
        self._is_plain = self._config.toolbox.format == "plain"
        described = (manual(request.tools) if request.tools else "") if self._is_plain else None
        self._renderer = self._config.renderer.with_tools(request.tools, described)
        self._own = [turn.message for turn in turns if turn]
        pairs = zip(request.messages, turns, strict=True)
        messages = [dict(turn.message) if turn else self._written(message) for message, turn in pairs]
        self.messages = self._renderer.prompt_template.with_manual(messages)

    def reading(self) -> Reading:
        """As the client gets it. A call that cannot be read, or is in a truncated reply, stays text."""
        turn = self._episode.turns[-1]
        text = turn.message["content"] if turn.before_stop is None else turn.before_stop
        reading = self._read(turn.context, text)
        if turn.is_whole and (
            calls := [call for call in reading.calls if not isinstance(call, str) and is_json(call[1])]
        ):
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
        """Any later message of the user's may hold a tool's output, so it is an observation."""
        prompt = takewhile(lambda message: message in self._opening or message["role"] == "system", history)
        sampled = {id(turn.message) for turn in self._episode.turns}
        given = [message for message in prompt if message["role"] != "tool" and id(message) not in sampled]
        return transcribe(self._renderer, history, given, self._episode.turns)

    def _tokens_left(self) -> int:
        return min(_tokens_left(self._episode), self._request.max_tokens or self._episode.max_tokens)

    def _cut(self, completion: Completion) -> tuple[Completion, str | None]:
        """As if sampling had ended with a stop string, or where parallel requests have used up the episode's tokens."""

        def before_stop(length: int) -> str | None:
            text = self._renderer.decode(completion.tokens[:length]) if self._request.stop else ""
            places = [place for stop in self._request.stop if (place := text.find(stop)) >= 0]
            return text[: min(places)] if places else None

        if not (left := _tokens_left(self._episode)):
            self._episode.limit = "length"
            raise EpisodeOver
        self._spent = self._episode.max_tokens - left  # so that a length penalty counts all of the episode's replies
        end, said = min(left, len(completion.tokens)), min(left, len(completion.tokens) - completion.stopped)
        kept = None
        if before_stop(said) is not None:
            end = bisect_left(range(said + 1), True, key=lambda length: before_stop(length) is not None)
            kept = before_stop(end)
        stopped = completion.stopped and end == len(completion.tokens)
        return Completion(completion.tokens[:end], completion.logprobs[:end], stopped), kept

    def _end(self, limit: StopReason) -> NoReturn:
        """The agent may shorten its history and ask again."""
        reason = f"The messages exceed this model's {TOO_LONG}. See rollout.max_observation_tokens."
        raise Refusal(reason, "context_length_exceeded", "messages")


def _tokens_left(episode: Episode) -> int:
    return episode.max_tokens - sum(len(turn.completion.tokens) for turn in episode.turns)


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
