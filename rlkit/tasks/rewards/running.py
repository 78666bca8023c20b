"""One reward over many traces: its threads, its errors, and the check on what it returns."""

import asyncio
import inspect
import math
import numbers
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlkit.core.components import Component
from rlkit.core.context import Context
from rlkit.core.errors import ComponentError, Unsound, describe
from rlkit.core.schedule import Schedule
from rlkit.core.trace import Group, Trace
from rlkit.tasks.rewards.signals import NeedsMainThread, off_main_thread

DEFAULT_THREADS = 16
SLOW_SECONDS = 0.05


Score = float | None | ComponentError


@dataclass
class Reward:
    component: Component
    weight: Schedule
    threads: int  # for a plain function; 0 runs it on the loop's own thread

    @property
    def name(self) -> str:
        return self.component.name

    @property
    def follows(self) -> bool:
        return bool(self.component.traits.get("follows"))

    async def scores(self, groups: list[Group], context: Context) -> dict[Trace, Score]:
        """Quick calls are made one after another, so that a run repeats exactly. After a slow one, they overlap."""
        by_group = self.component.traits.get("by_group")
        units = groups if by_group else [[trace] for group in groups for trace in group]
        pool = ThreadPoolExecutor(self.threads, f"reward-{self.name}") if self.threads and not self._is_async else None
        calls, slow = [], self._is_async
        try:
            for unit, rng in zip(units, context.rng.spawn(len(units)), strict=True):
                calls.append(asyncio.ensure_future(self._call(unit, replace(context, rng=rng), pool)))
                slow = slow or bool((await asyncio.wait(calls[-1:], timeout=SLOW_SECONDS))[1])
            results = await asyncio.gather(*calls)
        finally:
            if pool:
                pool.shutdown(wait=False, cancel_futures=True)
        return {
            trace: score
            for unit, own in zip(units, results, strict=True)
            for trace, score in zip(unit, own, strict=True)
        }

    @property
    def _is_async(self) -> bool:
        return self.component.traits.get("async") or self.component.is_async

    async def _call(self, unit: Group, context: Context, pool: ThreadPoolExecutor | None) -> list[Score]:
        by_group = self.component.traits.get("by_group")
        arguments = (unit if by_group else unit[0]), context
        try:
            result = await self._invoke(arguments, pool)
            result = await result if inspect.isawaitable(result) else result
        except Unsound:  # of a model that the reward asked, and no fault of its own
            raise
        except Exception as error:
            return [self._failure(unit[0], describe(error))] * len(unit)
        result = result.tolist() if hasattr(result, "tolist") else result  # a NumPy or PyTorch value
        if not by_group:
            return [self._checked(result, unit[0])]
        if not isinstance(result, list | tuple) or len(result) != len(unit):
            return [self._failure(unit[0], f"must return {len(unit)} scores, but returned {result!r:.100}.")] * len(
                unit
            )
        return [self._checked(score, trace) for score, trace in zip(result, unit, strict=True)]

    async def _invoke(self, arguments: tuple[Any, Context], pool: ThreadPoolExecutor | None) -> Any:
        if pool and self.threads:
            try:
                return await asyncio.wrap_future(pool.submit(off_main_thread, self.component, *arguments))
            except NeedsMainThread:
                self.threads = 0
        if threading.current_thread() is threading.main_thread():
            return self.component(*arguments)
        try:  # the whole run is in a thread, as in a notebook
            return off_main_thread(self.component, *arguments)
        except NeedsMainThread:
            raise RuntimeError("it sets a signal, which needs the main thread; run this from a script") from None

    def _checked(self, score: Any, trace: Trace) -> Score:
        if score is None:
            return None
        if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
            return self._failure(trace, f"must return a finite number or None, but returned {score!r:.100}.")
        return float(score)

    def _failure(self, trace: Trace, cause: str) -> ComponentError:
        return ComponentError(f"On {trace.task.place or 'a task'}, the reward '{self.name}' {cause}")
