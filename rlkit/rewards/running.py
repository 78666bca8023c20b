"""One reward over many traces: its threads, its time limit, its errors, and the check on what it returns."""

import asyncio
import inspect
import numbers
import reprlib
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import chain
from typing import Any, cast
from weakref import WeakKeyDictionary

from rlkit.config.components import Component
from rlkit.config.schedule import Schedule
from rlkit.core.batching import all_of, others_turn
from rlkit.core.context import Context
from rlkit.core.errors import ComponentError, CorruptWeights, describe
from rlkit.core.state import Stateful
from rlkit.core.trace import Group, Trace
from rlkit.rewards.threads import (
    NeedsMainThread,
    Outcome,
    OutOfTime,
    in_a_thread,
    interrupting,
    off_main_thread,
    outcome_within,
    watching_signals,
)

DEFAULT_THREADS = 16
DEFAULT_ASYNC_CALLS = 64
DEFAULT_TIMEOUT = 600.0  # seconds for one call
LARGEST_SCORE = 1e12  # its square, and a gradient's, still fit a float32
MAX_SERIAL_WAIT = 0.05  # seconds of waiting, after which calls overlap
_NOISE = 0.001  # seconds that a call may seem to wait for no reason of its own
_LEFT_RUNNING: set[asyncio.Task[None]] = set()  # asyncio itself keeps no reference to a task

Score = float | None | ComponentError


class Reward:
    def __init__(self, component: Component, weight: Schedule, threads: int | None, timeout: float | None) -> None:
        """`threads` is the most calls that overlap, or 0 for the main thread. None takes the default."""
        self.component, self.name, self.traits = component, component.name, component.traits
        self.weight, self.timeout = weight, timeout or self.traits.timeout or DEFAULT_TIMEOUT
        self.at_once, self.on_main_thread = threads or _default_concurrency(component), threads == 0
        self.has_state = isinstance(component.target, Stateful)
        self._semaphores: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
        self._waited: defaultdict[int, float] = defaultdict(float)  # by step, the seconds in which calls used no CPU
        self._raised = 0

    async def scores(self, traces: Group, context: Context, *, stop_at_error: bool) -> list[Score]:
        """Of one group, or of some of its traces. With `stop_at_error`, the first error is raised."""

        async def scored(unit: Group, own: Context) -> list[Score]:
            scores = await self._score(unit, own)
            for error in (score for score in scores if stop_at_error and isinstance(score, ComponentError)):
                self._raised += 1
                raise error
            return scores

        units = [traces] if self.traits.by_group else [[trace] for trace in traces]
        if len(units) == 1:
            return await scored(units[0], context)
        contexts = [replace(context, rng=rng) for rng in context.rng.spawn(len(units))]
        return list(chain.from_iterable(await all_of(map(scored, units, contexts))))

    async def _score(self, unit: Group, context: Context) -> list[Score]:
        try:
            result = await self._call(unit if self.traits.by_group else unit[0], context)
        except CorruptWeights:  # of a model that the reward asked, and no fault of its own
            raise
        except OutOfTime:
            cause = f"took more than {self.timeout:g} seconds, the limit in task.rewards.{self.name}.timeout."
            return [self._failed(unit[0], cause)] * len(unit)
        except (Exception, SystemExit) as error:
            return [self._failed(unit[0], describe(error))] * len(unit)
        result = result.tolist() if hasattr(result, "tolist") else result  # a NumPy or PyTorch value
        if not self.traits.by_group:
            return [self._checked(result, unit[0])]
        if not isinstance(result, list | tuple) or len(result) != len(unit):
            cause = f"must return {len(unit)} scores, but returned {_shown(result)}."
            return [self._failed(unit[0], cause)] * len(unit)
        return [self._checked(score, trace) for score, trace in zip(result, unit, strict=True)]

    async def _call(self, scored: Any, context: Context) -> Any:
        semaphore = self._semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.at_once))
        async with AsyncExitStack() as place:
            raised = self._raised
            await place.enter_async_context(semaphore)
            if self._raised > raised:  # that error may be about to cancel this call
                await others_turn()
            result = await self._started(scored, context, place)
            return await self._awaited(result) if inspect.isawaitable(result) else result

    async def _started(self, scored: Any, context: Context, place: AsyncExitStack) -> Any:
        if self.component.is_async:
            return self.component(scored, context)
        if not self.on_main_thread:
            try:
                return await self._in_a_thread(scored, context, place)
            except NeedsMainThread:
                self.on_main_thread = True
        if threading.current_thread() is threading.main_thread():
            with interrupting(self.timeout):
                return self.component(scored, context)
        try:  # the whole run is in a thread, as in a notebook
            with watching_signals():
                return off_main_thread(self.component, scored, context)
        except NeedsMainThread:
            raise RuntimeError("it sets a signal, which needs the main thread; run this from a script") from None

    async def _in_a_thread(self, scored: Any, context: Context, place: AsyncExitStack) -> Any:
        """The event loop waits for each call, so that a run repeats exactly, until they turn out to wait or be slow."""

        def timed() -> Any:
            began = time.monotonic() - time.thread_time()
            result = off_main_thread(self.component, scored, context)
            self._waited[context.step] += max(time.monotonic() - time.thread_time() - began - _NOISE, 0)
            return result

        place.enter_context(watching_signals())
        running = in_a_thread(timed, f"reward-{self.name}")
        if self._waited[context.step] < MAX_SERIAL_WAIT / 2 and wait([running], MAX_SERIAL_WAIT).not_done:
            self._waited[context.step] += MAX_SERIAL_WAIT
        try:
            result, error = running.result() if running.done() else await outcome_within(self.timeout, running)
        except asyncio.CancelledError:
            # A thread cannot be stopped, so it keeps its place among `threads` until it ends.
            _LEFT_RUNNING.add(task := asyncio.create_task(_hold(place.pop_all(), self.timeout, running)))
            task.add_done_callback(_LEFT_RUNNING.discard)
            raise
        if error:
            raise error
        return result

    async def _awaited(self, call: Awaitable[Any]) -> Any:
        """A coroutine may hang at an `await`, or block the event loop."""
        try:
            async with asyncio.timeout(self.timeout) as limit:
                with interrupting(self.timeout, lambda: inspect.iscoroutine(call) and call.cr_running):
                    return await call
        except TimeoutError:
            if limit.expired():
                raise OutOfTime from None
            raise

    def _checked(self, score: Any, trace: Trace) -> Score:
        score = score.tolist() if hasattr(score, "tolist") else score
        if score is None:
            return None
        if not isinstance(score, numbers.Real) or not -LARGEST_SCORE <= cast(float, score) <= LARGEST_SCORE:
            expected = f"a number from {-LARGEST_SCORE:g} to {LARGEST_SCORE:g} or None"
            return self._failed(trace, f"must return {expected}, but returned {_shown(score)}.")
        return float(score)

    def _failed(self, trace: Trace, cause: str) -> ComponentError:
        return ComponentError(f"On {trace.task.place or 'a task'}, the reward '{self.name}' {cause}")


async def _hold(place: AsyncExitStack, seconds: float, running: Future[Outcome]) -> None:
    async with place:
        with suppress(OutOfTime):
            await outcome_within(seconds, running)


def _default_concurrency(component: Component) -> int:
    if component.is_async:
        return DEFAULT_ASYNC_CALLS
    # An instance or a model has state, so its calls do not overlap unless the user says that they may.
    stateless = component.traits.foreign or component.traits.stateless or inspect.isroutine(component.target)
    return DEFAULT_THREADS if stateless and not component.traits.model else 1


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of more than 4,300 digits
        return "a huge number"
