"""Worker processes that compare formulas. A time limit by signal, as math-verify's is, fails off the main thread and
cannot interrupt C code; a process can be killed from anywhere."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from importlib.machinery import ModuleSpec
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from pebble import ProcessExpired, ProcessPool

from rlkit.core.errors import RunError

MAX_WORKERS = 4


class _Worker(SpawnProcess):
    def start(self) -> None:
        """It does not run the user's script again, as a spawned process would, and a daemon process may start it."""
        main, parent = sys.modules["__main__"], multiprocessing.current_process()
        before = main.__spec__, parent.daemon
        main.__spec__, parent.daemon, self.daemon = ModuleSpec("__main__", None), False, True
        try:
            super().start()
        finally:
            main.__spec__, parent.daemon = before


class _Context(SpawnContext):
    Process = _Worker


class MathPool:
    """Safe to use from any thread. The workers start with the first job."""

    def __init__(self, size: int) -> None:
        self.size, self._lock = size, threading.Lock()
        self.pool: ProcessPool | None = None

    def ask(self, gold: str, answer: str | None, seconds: float, tolerance: float = 0.0) -> bool | None:
        """Whether the two are equal, or without an answer whether the gold can be read. None if time ran out.

        The time counts from when a worker takes the job, so a queue of endless jobs fails nobody behind them.
        """
        for _ in range(2):  # pebble gives up a pool when one of its idle workers is killed
            with self._lock:
                if not (self.pool and self.pool.active):
                    self.pool = ProcessPool(self.size, initializer=_in_worker, initargs=["prepare"], context=_Context())
                job = self.pool.schedule(_in_worker, ["answer", gold, answer, tolerance, seconds], timeout=seconds)
            try:
                return job.result()
            except (TimeoutError, ProcessExpired):
                return None
            except BrokenProcessPool:
                continue
        raise RunError("The maths verifier did not start. Its error is above.")


def _in_worker(function: str, *arguments: Any) -> Any:
    from rlkit.rewards.math import formulas  # SymPy takes a second to import, and only a worker needs it

    return getattr(formulas, function)(*arguments)


def shared_pool() -> MathPool:
    return _pool_of(os.getpid())  # a forked child must not talk to its parent's workers


@cache
def _pool_of(process: int) -> MathPool:
    return MathPool(min(MAX_WORKERS, os.cpu_count() or 1))
