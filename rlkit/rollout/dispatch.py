"""From the episodes' turns to the sampler's requests, and each reply back to its episode as soon as it ends."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from rlkit.core.batching import cancel_all, gathering, others_turn
from rlkit.core.images import Images, keyed
from rlkit.core.protocols import Completion, Inference, Request, Sampling
from rlkit.core.stopwatch import Stopwatch
from rlkit.core.trace import Tokens

_NUMBERS = itertools.count(1)


@dataclass(eq=False)
class TokenCount:
    """What has been sampled for one group, aborted replies included."""

    tokens: int = 0

    def add(self, tokens: int) -> None:
        self.tokens += tokens


class Query(NamedTuple):
    group: int  # within its session
    episode: int  # within its group
    place: Any  # within its episode
    tokens: Tokens
    seed: int
    max_tokens: int
    images: Images


_Asked = tuple[Query, asyncio.Future[Completion]]


@dataclass(eq=False)
class Session:
    """Groups that were launched together. Only their turns can share a call to the sampler."""

    counts: list[TokenCount]  # by group
    number: int = field(default_factory=lambda: next(_NUMBERS))
    live: set[tuple[int, int]] = field(default_factory=set)  # its running episodes
    pending: list[_Asked] = field(default_factory=list)
    calls: set[asyncio.Task[None]] = field(default_factory=set)


@dataclass(eq=False)
class Dispatcher:
    """With `fixed_batches` the sampler gets one call at a time, of the oldest session's next turns.

    Which replies are decoded together, and so their rounding, then does not depend on timing, unless an environment
    is slow. Otherwise every turn goes to the sampler as it comes.
    """

    sampler: Inference
    sampling: Sampling
    multi_turn: bool
    fixed_batches: bool
    occupancy: Stopwatch = field(default_factory=Stopwatch)  # entered once for each reply that the sampler owes
    _sessions: dict[Session, None] = field(default_factory=dict)  # oldest first
    _asking: set[Session] = field(default_factory=set)
    _queries: int = 0
    _server: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def session(self, counts: list[TokenCount]) -> AsyncIterator[Session]:
        """On leaving, its unfinished replies are aborted, and the sampler frees what it kept for later turns."""
        session = Session(counts)
        self._sessions[session] = None
        try:
            yield session
        finally:
            del self._sessions[session]
            self._asking.discard(session)
            try:
                await cancel_all(session.calls)
            finally:
                self.sampler.end_session(session.number)

    async def sample(self, session: Session, query: Query) -> Completion:
        session.pending.append((query, reply := asyncio.get_running_loop().create_future()))
        self._asking.add(session)
        self._queries += 1
        if not self._server or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await reply

    async def _serve(self) -> None:
        while self._asking:
            await (gathering(lambda: self._queries, self._is_full) if self.fixed_batches else others_turn())
            for session in sorted(self._asking, key=lambda session: session.number):
                self._asking.remove(session)
                asked, session.pending = [each for each in session.pending if not each[1].done()], []
                if asked:
                    session.calls.add(call := asyncio.create_task(self._generate(session, asked)))
                    call.add_done_callback(session.calls.discard)
                    if self.fixed_batches:
                        await asyncio.wait([call])
                        break

    def _is_full(self) -> bool:
        oldest = next((session for session in self._sessions if session.live), None)
        return not oldest or oldest.live <= {query[:2] for query, _ in oldest.pending}

    async def _generate(self, session: Session, asked: list[_Asked]) -> None:
        """Requests go in episode order, not arrival order. Neighbours with the same context share a request."""
        owed = {reply for _, reply in asked}
        self.occupancy.change(len(owed))

        def answer(alike: list[_Asked], place: int, completion: Completion) -> None:
            query, reply = alike[place]
            if reply in owed:
                owed.remove(reply)
                self.occupancy.change(-1)
                session.counts[query.group].add(len(completion.tokens))
            if not reply.done():
                reply.set_result(completion)

        def request(alike: list[_Asked]) -> Request:
            first, seeds = alike[0][0], [query.seed for query, _ in alike]
            number = session.number if self.multi_turn else 0
            listeners = partial(answer, alike), session.counts[first.group].add
            return Request(first.tokens, seeds, first.max_tokens, number, first.group, first.images, *listeners)

        runs = [list(run) for _, run in itertools.groupby(sorted(asked, key=lambda each: each[0][:3]), _context)]
        try:
            found = await self.sampler.generate([*map(request, runs)], self.sampling)
            for alike, completions in zip(runs, found, strict=True):
                for place, completion in enumerate(completions):
                    answer(alike, place, completion)
        except Exception as error:
            for reply in (reply for reply in owed if not reply.done()):
                reply.set_exception(error)
        finally:
            self.occupancy.change(-len(owed))


def _context(asked: _Asked) -> tuple[int, int, bytes]:
    query, _ = asked
    return query.group, query.max_tokens, keyed(query.tokens, query.images).tobytes()
