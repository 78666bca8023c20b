"""`Chat`, through which an environment talks to the model."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.core.images import Images
from rlkit.core.protocols import Completion
from rlkit.core.trace import Branch, Message, StopReason, Tokens, Trace
from rlkit.data.extraction import with_opening
from rlkit.data.templating.rendering import Prompt, Renderer
from rlkit.envs.formats import Call, Reading, for_the_template, read
from rlkit.envs.tools import Toolbox
from rlkit.envs.turns import Transcript, Turn, branches_of, transcribe

_ROLES = ("user", "tool", "system")


class EpisodeOver(BaseException):
    """No more replies can be sampled. It is not an `Exception`, so that an environment does not swallow it."""


@dataclass(frozen=True)
class EpisodeConfig:
    """What the episodes of a run share."""

    renderer: Renderer
    toolbox: Toolbox
    may_fork: bool
    max_turns: int
    max_tool_tokens: int
    room: int  # for observations and the template's own tokens, beyond the prompt and the sampled ones
    positions: int | None


@dataclass(eq=False)
class Episode:
    config: EpisodeConfig
    prompt: Prompt
    seed: int
    max_tokens: int
    context: Context
    # (place, context, seed, most tokens, images)
    sample: Callable[[Any, Tokens, int, int, Images], Awaitable[Completion]]
    info: dict[str, Any] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    calls: int = 0
    called: dict[int, list[Call]] = field(default_factory=dict)  # by the `id` of a reply's message
    limit: StopReason | None = None  # the one that a chat ran into
    failure: Exception | None = None  # of the sampler, which is the run's concern and not the environment's
    waiting: set[asyncio.Future[Completion]] = field(default_factory=set)
    closed: bool = False

    def __post_init__(self) -> None:
        # A message is known by the identity of its original, of which an environment only ever holds copies.
        self.given = [dict(message) for message in self.prompt.task.messages]
        self.originals = list(self.given)

    def close(self) -> None:
        """Forks that are still going get no more replies."""
        self.closed = True
        for reply in self.waiting:
            reply.cancel()


class Chat:
    """`messages` may be edited freely: each reply is sampled in the context that they give at that moment."""

    def __init__(self, episode: Episode) -> None:
        self.messages: list[Message] = [dict(message) for message in episode.given]
        self.info = episode.info  # shared by forks; it becomes `trace.info`, for rewards to read
        self.context: Context = episode.context
        self._episode, self._config = episode, episode.config
        self._renderer, self._tools = (
            episode.config.renderer.for_task(episode.prompt.task),
            episode.config.toolbox.schemas,
        )
        self._line: tuple[int, ...] = ()
        self._own = list(episode.given)  # the originals of this chat and of those that it was forked from
        self._turns = self._spent = self._forks = 0
        self._waiting = False

    @property
    def exhausted(self) -> bool:
        """Whether its turns or sampled tokens are spent, so that asking for a reply would end the episode."""
        self._history()
        return self._turns >= self._config.max_turns or self._spent >= self._episode.max_tokens

    async def reply(self) -> str:
        """Have the actor answer, and add that to the chat. Beyond a limit, the whole episode ends."""
        episode, (history, last) = self._episode, self._history()
        if self._waiting:
            raise ConfigError("An environment asked one chat for two replies at once. Give each a chat.fork().")
        if episode.closed or self._turns >= self._config.max_turns:
            self._end("turns")
        context, place = self._transcript(history), (self._line, self._turns)
        most = len(episode.prompt.tokens) + episode.max_tokens + self._config.room
        most = min(self._tokens_left(), min(most, self._config.positions or most) - len(context.tokens))
        if most < 1:
            self._end("length")
        self._waiting = True
        sampling = asyncio.ensure_future(episode.sample(place, context.tokens, self._seed(), most, context.images))
        episode.waiting.add(sampling)
        try:
            completion = await sampling
        except Exception as error:
            episode.failure = error
            raise EpisodeOver from None
        finally:
            self._waiting = False
            episode.waiting.remove(sampling)
        completion, before_stop = self._cut(completion)
        text = self._config.renderer.decode(completion.tokens[: -1 if completion.stopped else None])
        self._turns, self._spent = self._turns + 1, self._spent + len(completion.tokens)
        message, tools = self._append("assistant", text), self._renderer.template_kwargs.get("tools")
        shown = for_the_template(
            self._config.toolbox.format, with_opening(context.text, text), self._read(context, text)
        )
        episode.turns.append(Turn(place, last, context, completion, message, self._spent, tools, shown, before_stop))
        return text

    def add(self, role: str, content: str) -> None:
        """Add an observation. A tool's is cut to `rollout.max_tool_tokens`."""
        if role not in _ROLES or not isinstance(content, str):
            raise ConfigError(f"chat.add takes a role ({', '.join(_ROLES)}) and text, not {(role, content)!r:.80}.")
        content = content.encode(errors="replace").decode()  # a tokenizer refuses half a surrogate pair
        if role == "tool":
            content = self._config.renderer.shortened(content, self._config.max_tool_tokens)
        self._append(role, content)

    async def call_tools(self) -> bool:
        """Run the last reply's calls, add their results, and say whether it made any. A truncated reply makes none."""
        last = self._history()[1]
        if self._episode.closed or not (last and last.completion.stopped and self._config.toolbox.tools):
            return False
        calls = self._read(last.context, last.message["content"]).calls
        results = await self._config.toolbox.answer(calls, self.context)
        self._episode.called[id(last.message)] = calls
        self._episode.calls += len(results)
        for result in results:
            self.add("tool", result)
        return bool(results)

    def fork(self) -> "Chat":
        """A chat that goes on from here by itself, with what is left of the limits. Its replies are trained on too."""
        if not self._config.may_fork:
            raise ConfigError('chat.fork() needs forks=True: @rlkit.environment("NAME", forks=True).')
        self._forks += 1
        fork = Chat(self._episode)
        fork.messages, fork._line = [dict(message) for message in self.messages], (*self._line, self._forks)
        fork._own, fork._turns, fork._spent = list(self._own), self._turns, self._spent
        fork.context = replace(self.context, rng=self.context.rng.spawn(1)[0])
        return fork

    def trace(self, failed: bool = False) -> Trace:
        episode, (history, last) = self._episode, self._history()
        replies = [m["content"] for m in history if m["role"] == "assistant" and all(m is not g for g in episode.given)]
        if last and last.before_stop is not None:
            replies[-1] = last.before_stop
        stop: StopReason = "length" if last and not last.is_whole else episode.limit or "done"
        if stop == "done" and not (failed or (replies and episode.turns)):
            raise ConfigError(
                "The environment left no reply in its chat. It must `await chat.reply()`, or take a fork's with "
                "`chat.messages = fork.messages`."
            )
        spent = [turn.spent for turn in episode.turns]
        called = ([call for call in episode.called.get(id(m), ()) if not isinstance(call, str)] for m in history)
        return Trace(
            task=episode.prompt.task,
            prompt=episode.prompt.text,
            messages=history,
            response=replies[-1] if replies else "",
            branches=branches_of(episode.turns) or [Branch.reply(episode.prompt.tokens, [], [], episode.prompt.images)],
            stop="error" if failed else stop,
            info=self.info,
            turns=len(episode.turns),
            forked_tokens=sum(len(turn.completion.tokens) for turn in episode.turns) - max(spent, default=0),
            source=episode.prompt.source,
            tool_calls={index: calls for index, calls in enumerate(called) if calls},
        )

    def _tokens_left(self) -> int:
        return self._episode.max_tokens - self._spent

    def _cut(self, completion: Completion) -> tuple[Completion, str | None]:
        """The part that counts, and its text before any stop string that has ended it."""
        return completion, None

    def _read(self, context: Transcript, text: str) -> Reading:
        return read(self._config.toolbox.format, with_opening(context.text, text), self._tools)

    def _append(self, role: str, content: str) -> Message:
        self.messages.append({"role": role, "content": content})
        return self._original(self.messages[-1])

    def _original(self, message: Message) -> Message:
        self._own.append(original := dict(message))
        self._episode.originals.append(original)
        return original

    def _history(self) -> tuple[list[Message], Turn | None]:
        """The originals of `messages`, and their last turn. One taken from a fork counts against the limits."""
        found: dict[int, Message] = {}
        for message in self.messages:
            equal = (each for each in (*self._own, *self._episode.originals) if each == message)
            original = next((each for each in equal if id(each) not in found), None) or self._original(message)
            found[id(original)] = original
        turns = {id(turn.message): turn for turn in self._episode.turns}
        if last := next((turns[key] for key in reversed(found) if key in turns), None):
            self._turns, self._spent = max(self._turns, last.place[1] + 1), max(self._spent, last.spent)
        return list(found.values()), last

    def _transcript(self, history: list[Message]) -> Transcript:
        episode, prompt = self._episode, self._episode.prompt
        if history == episode.given:
            return Transcript.of(prompt.text, prompt.tokens, tuple(history), images=prompt.images)
        return transcribe(self._renderer, history, episode.given, episode.turns, prompt.task.images)

    @property
    def episode(self) -> Episode:
        return self._episode

    def _seed(self) -> int:
        if not (self._line or self._turns):
            return self._episode.seed
        sequence = np.random.SeedSequence(self._episode.seed, spawn_key=(self._turns, *self._line))
        return int(sequence.generate_state(1, np.uint64)[0]) >> 1

    def _end(self, limit: StopReason) -> NoReturn:
        self._episode.limit = limit
        raise EpisodeOver
