"""The vLLM engines of one model: sharing work out among them, and keeping them alive, awake and up to date."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rlkit.cluster.restarts import Restarts
from rlkit.cluster.vllm.engine import EngineGone, VllmEngine
from rlkit.core.batching import all_of
from rlkit.core.errors import OutOfMemory
from rlkit.core.probes import Probe
from rlkit.core.protocols import BatchLimits, Completion, Request, Sample, Sampling
from rlkit.core.trace import Floats

Step = Callable[[], Awaitable[None]]
Call = Callable[[VllmEngine], Awaitable[Any]]


class EnginePool:
    """`feed` sends the present weights to all the engines, for a model whose weights change.

    `make_room` comes before an engine is started again.
    """

    def __init__(
        self, engines: list[VllmEngine], restarts: Restarts, feed: Step | None = None, make_room: Step | None = None
    ) -> None:
        self.engines, self.restarts, self.feed, self.make_room = engines, restarts, feed, make_room
        self.cap, self.asleep = 0, False
        self._is_current = True
        self._readying: asyncio.Task[None] | None = None
        self._homes: dict[int, dict[int, VllmEngine]] = {}  # by session, and then by group
        self._changing, self._queue, self._freed = asyncio.Lock(), asyncio.Lock(), asyncio.Event()
        self._limit(engines[0].spec.max_sequences if engines else 0)

    async def start(self) -> None:
        """Launched engines have the weights of their files, which are the learners' too."""
        with suppress(EngineGone):
            await all_of(engine.loaded() for engine in self.engines)
        await self.ready()

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """A group stays on one engine, in all its turns, since that one has its prefix in the cache."""

        async def sample(request: Request, place: int, engine: VllmEngine) -> Completion:
            own = replace(sampling, max_tokens=request.limit(sampling))
            completion = await engine.generate(request, request.seeds[place], own)
            request.on_reply(place, completion)
            return completion

        async def answered(request: Request) -> list[Completion]:
            homes = self._homes.setdefault(request.session, {}) if request.session else {}
            calls: list[Call] = [partial(sample, request, place) for place in range(len(request.seeds))]
            return await self._on_one(calls, homes, request.group)

        return await all_of(map(answered, requests))

    def end_session(self, session: int) -> None:
        self._homes.pop(session, None)

    async def score(self, model: str, samples: list[Sample], probe: Probe | None = None) -> list[Floats]:
        """At a temperature of 1."""

        async def scored(sample: Sample) -> Floats:
            (found,) = await self._on_one([lambda engine: engine.call("score", sample)], {})
            return found

        return await all_of(map(scored, samples))

    async def resize(self, limits: BatchLimits) -> None:
        if limits.max_sequences != self.cap:
            self._limit(limits.max_sequences)

    async def sync_weights(self) -> None:
        """If one is found dead, that waits until they are next needed, so the step can end first."""
        async with self._changing:
            self._is_current = False
            with suppress(EngineGone):
                await self._refresh()

    def outdate(self) -> None:
        """The weights have changed. The engines get them when they are next needed."""
        self._is_current = False

    @asynccontextmanager
    async def sleeping(self) -> AsyncIterator[None]:
        """The engines finish what they have been given, and then sleep for at least as long as this block runs."""
        while any(engine.load for engine in self.engines):
            self._freed.clear()
            await self._freed.wait()
        async with self._changing:
            if not self.asleep:
                self.asleep, self._is_current = True, False
                await all_of(map(_put_to_sleep, self.engines))
            yield

    async def ready(self) -> None:
        """Waking and restarting have a task of their own, so that an aborted request does not leave them half done."""
        if self._changing.locked() or not (self._is_current and all(engine.actor for engine in self.engines)):
            if not self._readying or self._readying.done():
                self._readying = asyncio.create_task(self._get_ready())
            await asyncio.shield(self._readying)

    def close(self) -> None:
        """Before its engines are ended, or they would be started again."""
        if self._readying:
            self._readying.cancel()

    async def _get_ready(self) -> None:
        async with self._changing:
            while not (self._is_current and all(engine.actor for engine in self.engines)):
                self._is_current = False
                for engine in (engine for engine in self.engines if not engine.actor):
                    if engine.loss:
                        self.restarts.spend(engine.loss, "Starting another, with the present weights")
                        engine.loss = None
                    if self.make_room:
                        await self.make_room()
                    engine.launch()
                with suppress(EngineGone):
                    await self._refresh()

    async def _refresh(self) -> None:
        await all_of(engine.loaded() for engine in self.engines)
        if not all(engine.actor for engine in self.engines):
            raise EngineGone
        if self.feed:
            self.asleep = False  # some may wake, even if this fails
            await self.feed()
        self._is_current = True

    async def _on_one(self, calls: list[Call], homes: dict[int, VllmEngine], group: int = 0) -> list[Any]:
        engine = await self._choose(len(calls), homes, group)
        owed = len(calls)

        def release(count: int) -> None:
            nonlocal owed
            engine.load, owed = engine.load - count, owed - count
            self._freed.set()

        async def answered(call: Call) -> Any:
            result = await self._answer(engine, call)
            release(1)
            return result

        try:
            return await all_of(map(answered, calls))
        finally:
            release(owed)

    async def _choose(self, count: int, homes: dict[int, VllmEngine], group: int) -> VllmEngine:
        """The least busy, and not before it has room: nobody knows which will finish first."""
        if group not in homes:
            async with self._queue:
                while group not in homes and min(engine.load for engine in self.engines) >= self.cap:
                    self._freed.clear()
                    await self._freed.wait()
        engine = homes.setdefault(group, min(self.engines, key=lambda engine: engine.load))
        engine.load += count
        return engine

    async def _answer(self, engine: VllmEngine, call: Call) -> Any:
        while True:
            await self.ready()
            try:
                async with engine.places:  # taken anew for each try, since running out of memory leaves fewer
                    with suppress(EngineGone):
                        return await call(engine)
            except OutOfMemory as error:
                error.sequences = error.size = min(self.cap, engine.load)
                raise

    def _limit(self, cap: int) -> None:
        self.cap = cap
        for engine in self.engines:
            engine.places = asyncio.Semaphore(cap)


async def _put_to_sleep(engine: VllmEngine) -> None:
    with suppress(EngineGone):
        await engine.loaded()
        await engine.call("sleep")
