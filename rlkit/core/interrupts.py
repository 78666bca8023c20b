"""SIGTERM and Ctrl-C. They stop a run at once, except while it is changing or saving its weights."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rlkit.core.batching import SERVER
from rlkit.core.errors import Interrupted

ECHO_SECONDS = 0.05  # a wrapper such as `timeout` passes on a signal that the process has also had itself


class StopSignal:
    """The first signal raises `Interrupted`. A second Ctrl-C does whatever Ctrl-C did before, wherever it falls."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._since = 0.0
        self._held = 0
        self._raised = False
        self._before: dict[int, Any] = {}
        self._task: asyncio.Task[object] | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
        self._before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
            self.check()
        finally:
            for number, handler in self._before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Within this, a signal also ends whatever the present task is waiting for."""
        task = asyncio.current_task()
        outer, self._task = self._task, task
        try:
            self.check()
            yield
        except asyncio.CancelledError:
            if task and self.signal is not None:
                task.uncancel()
                self.check()
            raise
        finally:
            self._task = outer

    @contextmanager
    def held_off(self) -> Iterator[None]:
        """Within this, a signal waits for the next `check`."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1

    def check(self) -> None:
        if self.signal is not None:
            self._raised = True
            raise Interrupted(self.signal) from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal is not None:
            if number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
                before = self._before[number]
                (before if callable(before) else signal.default_int_handler)(number, frame)
            return
        self.signal, self._since = number, time.monotonic()
        os.write(2, b"\nStopping. Ctrl-C again exits at once, without saving.\n")  # print() is not re-entrant
        if self._held:
            return
        # An exception raised into the event loop's own code, or into another task, would pass the run's task by.
        if (loop := asyncio._get_running_loop()) and self._task and asyncio.current_task() is not self._task:
            loop.call_soon_threadsafe(self._cancel)
            if (task := asyncio.current_task()) and task.get_name() == SERVER:  # its next await may be minutes away
                raise asyncio.CancelledError
        elif self._task or not loop:
            self.check()

    def _cancel(self) -> None:
        if self._task and not (self._held or self._raised):
            self._task.cancel()
