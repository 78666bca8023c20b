"""One reward over many traces: its threads, its time limit, its errors, and the check on what it returns."""

import asyncio
import inspect
import numbers
import reprlib
import threading
import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast
from weakref import WeakKeyDictionary

from rlkit.config.components import Component
from rlkit.config.schedule import Schedule
from rlkit.core.context import Context
from rlkit.core.errors import ComponentError, CorruptWeights, describe
from rlkit.core.trace import Group, Trace
from rlkit.rewards.threads import NeedsMainThread, OutOfTime, in_a_thread, interrupting, off_main_thread, outcome_within

DEFAULT_THREADS = 16
DEFAULT_ASYNC_CALLS = 64
DEFAULT_TIMEOUT = 600.0  # seconds for one call
LARGEST_SCORE = 1e12  # its square, and a gradient's, still fit a float32
MAX_SERIAL_WAIT = 0.05  # seconds of waiting, after which calls overlap
_NOISE = 0.001  # seconds that a call may seem to wait for no reason of its own

Score = float | None | ComponentError


class Reward:
    def __init__(self, component: Component, weight: Schedule, threads: int | None, timeout: float | None) -> None:
        """`threads` is the most calls that overlap, or 0 for the main thread. None takes the default."""
        self.component, self.name, self.traits = component, component.name, component.traits
        self.weight, self.timeout = weight, timeout or DEFAULT_TIMEOUT
        self.at_once, self.on_main_thread = threads or _default_concurrency(component), threads == 0
        self._semaphores: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    async def scores(self, groups: list[Group], context: Context, *, stop_at_error: bool) -> dict[Trace, Score]:
        """Calls are made one after another, so that a run repeats exactly, until they turn out to wait or be slow."""
        units = groups if self.traits.by_group else [[trace] for group in groups for trace in group]
        semaphore = self._semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.at_once))
        batch = _Calls(self, semaphore, stop_at_error)
        calls, overlap = [], self.component.is_async
        for unit, rng in zip(units, context.rng.spawn(len(units)), strict=True):
            calls.append(asyncio.ensure_future(batch.score(unit, replace(context, rng=rng))))
            if not overlap:
                _, pending = await asyncio.wait(calls[-1:], timeout=MAX_SERIAL_WAIT - batch.waited)
                overlap = bool(pending) or batch.waited > MAX_SERIAL_WAIT / 2
        scores = chain.from_iterable(await asyncio.gather(*calls))
        return dict(zip(chain.from_iterable(units), scores, strict=True))


@dataclass
class _Calls:
    """The calls of one reward on one batch."""

    reward: Reward
    semaphore: asyncio.Semaphore
    stop_at_error: bool
    waited: float = 0.0  # seconds in which its calls used no CPU
    failure: ComponentError | None = None

    async def score(self, unit: Group, context: Context) -> list[Score]:
        reward, by_group = self.reward, self.reward.traits.by_group
        try:
            async with self.semaphore:
                if self.failure and self.stop_at_error:  # the run ends anyway, so no more calls are waited for
                    return [self.failure] * len(unit)
                result = await self._call(unit if by_group else unit[0], context)
                result = await self._awaited(result) if inspect.isawaitable(result) else result
        except CorruptWeights:  # of a model that the reward asked, and no fault of its own
            raise
        except OutOfTime:
            cause = f"took more than {reward.timeout:g} seconds, the limit in task.rewards.{reward.name}.timeout."
            return [self._failed(unit[0], cause)] * len(unit)
        except (Exception, SystemExit) as error:
            return [self._failed(unit[0], describe(error))] * len(unit)
        result = result.tolist() if hasattr(result, "tolist") else result  # a NumPy or PyTorch value
        if not by_group:
            return [self._checked(result, unit[0])]
        if not isinstance(result, list | tuple) or len(result) != len(unit):
            cause = f"must return {len(unit)} scores, but returned {_shown(result)}."
            return [self._failed(unit[0], cause)] * len(unit)
        return [self._checked(score, trace) for score, trace in zip(result, unit, strict=True)]

    async def _call(self, *arguments: Any) -> Any:
        reward = self.reward
        if reward.component.is_async:
            return reward.component(*arguments)
        if not reward.on_main_thread:
            try:
                return await self._in_a_thread(*arguments)
            except NeedsMainThread:
                reward.on_main_thread = True
        if threading.current_thread() is threading.main_thread():
            with interrupting(reward.timeout):
                return reward.component(*arguments)
        try:  # the whole run is in a thread, as in a notebook
            return off_main_thread(reward.component, *arguments)
        except NeedsMainThread:
            raise RuntimeError("it sets a signal, which needs the main thread; run this from a script") from None

    async def _in_a_thread(self, *arguments: Any) -> Any:
        def timed() -> Any:
            began = time.monotonic() - time.thread_time()
            result = off_main_thread(self.reward.component, *arguments)
            self.waited += max(time.monotonic() - time.thread_time() - began - _NOISE, 0)
            return result

        running = in_a_thread(timed, f"reward-{self.reward.name}")
        result, error = await outcome_within(self.reward.timeout, running)
        if error:
            raise error
        return result

    async def _awaited(self, call: Awaitable[Any]) -> Any:
        """A coroutine may hang at an `await`, or block the event loop."""
        try:
            async with asyncio.timeout(self.reward.timeout) as limit:
                with interrupting(self.reward.timeout, lambda: inspect.iscoroutine(call) and call.cr_running):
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
        error = ComponentError(f"On {trace.task.place or 'a task'}, the reward '{self.reward.name}' {cause}")
        self.failure = self.failure or error
        return error


def _default_concurrency(component: Component) -> int:
    if component.is_async:
        return DEFAULT_ASYNC_CALLS
    # An instance or a model has state, so its calls do not overlap unless the user says that they may.
    stateless = component.traits.foreign or inspect.isroutine(component.target)
    return DEFAULT_THREADS if stateless and not component.traits.model else 1


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of more than 4,300 digits
        return "a huge number"
