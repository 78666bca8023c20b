"""Many coroutines, one model: calls that are made side by side are served together."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")
QUIET_TURNS = 16  # of the event loop with no new call, after which every coroutine that is not waiting has had its go
PATIENCE_SECONDS = 0.05
SERVER = "rlkit-batch"  # the name of the task that does the work


class Batcher(Generic[Q, A]):
    """`work` answers a list of queries, one list at a time. Unless the list `is_full`, it waits briefly for more."""

    def __init__(
        self, work: Callable[[list[Q]], Awaitable[list[A]]], is_full: Callable[[list[Q]], bool] = lambda _: True
    ) -> None:
        self.work, self.is_full = work, is_full
        self._pending: list[tuple[Q, asyncio.Future[A]]] = []
        self._server: asyncio.Task[None] | None = None
        self._callers = 0

    async def __call__(self, query: Q) -> A:
        self._pending.append((query, answer := asyncio.get_running_loop().create_future()))
        if not self._server or self._server.done():
            self._server = asyncio.create_task(self._serve(), name=SERVER)
        self._callers += 1
        try:
            return await answer
        finally:
            self._callers -= 1
            if not self._callers:  # if they were cancelled, the work is of use to nobody
                self._server.cancel()
                self._server, self._pending = None, []

    async def _serve(self) -> None:
        while self._pending:
            await self._wait_for_more()
            batch, self._pending = [each for each in self._pending if not each[1].cancelled()], []
            try:
                answers = await self.work([query for query, _ in batch]) if batch else []
            except Exception as error:
                for future in (future for _, future in batch if not future.done()):
                    future.set_exception(error)
            else:
                for (_, future), answer in zip(batch, answers, strict=True):
                    if not future.done():
                        future.set_result(answer)

    async def _wait_for_more(self) -> None:
        deadline = None
        while True:
            count = len(self._pending)
            for _ in range(QUIET_TURNS):
                await asyncio.sleep(0)
            if len(self._pending) == count:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if self.is_full([query for query, _ in self._pending]) or time.monotonic() > deadline:
                    return
                await asyncio.sleep(0.001)


async def all_of(calls: Iterable[Awaitable[A]]) -> list[A]:
    """Like `asyncio.gather`, but on a failure the other calls are cancelled and awaited before it is raised."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return list(await asyncio.gather(*tasks))
    except Exception:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
