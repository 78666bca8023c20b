"""Many coroutines, one model: calls that are made side by side are served together."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Q = TypeVar("Q")
A = TypeVar("A")
QUIET_TURNS = 16  # of the event loop with no new call, after which every coroutine that is not waiting has had its go
PATIENCE_SECONDS = 0.05
SERVER = "rlkit-batch"  # the name of the task that does the work
_cancelled: WeakSet[asyncio.Future[Any]] = WeakSet()


class Batcher(Generic[Q, A]):
    """`work` answers a list of queries, one list at a time."""

    def __init__(self, work: Callable[[list[Q]], Awaitable[list[A]]]) -> None:
        self.work = work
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
            await gathering(lambda: len(self._pending))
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


async def gathering(count: Callable[[], int], is_full: Callable[[], bool] = lambda: True) -> None:
    """Wait until the `count` of calls stops rising. Unless their batch `is_full`, wait briefly for more."""
    deadline = None
    while True:
        before = count()
        await others_turn()
        if count() == before:
            deadline = deadline or time.monotonic() + PATIENCE_SECONDS
            if is_full() or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.001)


async def others_turn() -> None:
    """Let the coroutines that are ready run, and those that they wake in turn."""
    for _ in range(QUIET_TURNS):
        await asyncio.sleep(0)


async def all_of(calls: Iterable[Awaitable[A]]) -> list[A]:
    """Like `asyncio.gather`, but however it ends, none of the calls is still running."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        if tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        return [task.result() for task in tasks if task.done()]  # one is left out only if another raises
    except (Exception, asyncio.CancelledError):
        await cancel_all(tasks)
        raise


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel them, and wait for them to end. None is cancelled twice, which would cut its clearing up short."""
    tasks = list(tasks)
    running = [task for task in tasks if not task.done()]
    for task in (task for task in running if task not in _cancelled):
        _cancelled.add(task)
        task.cancel()
    if running:
        await asyncio.wait(running)
    for task in (task for task in tasks if not task.cancelled()):
        task.exception()  # or asyncio would print it
