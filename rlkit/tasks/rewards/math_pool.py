"""Worker processes that compare formulas. A time limit by signal, as math-verify's is, fails off the main thread and
cannot interrupt C code; a process can be killed from anywhere."""

import atexit
import json
import os
import queue
import selectors
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from rlkit.core.errors import RunError

START_SECONDS = 120
MAX_WORKERS = 8


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with tempfile.TemporaryFile() as errors:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment
            )
            if self._reply(START_SECONDS) is None:
                self.kill()
                errors.seek(0)
                raise RunError(f"The maths verifier did not start: {errors.read().decode(errors='replace')[-500:]}")

    def ask(self, gold: str, answer: str | None, seconds: float, tolerance: float) -> bool | None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps([seconds, gold, answer, tolerance]).encode() + b"\n")
        self.process.stdin.flush()
        return self._reply(seconds)

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def _reply(self, seconds: float) -> bool | None:
        assert self.process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            line = self.process.stdout.readline() if selector.select(seconds) else b""
        return json.loads(line) if line else None


class MathPool:
    """Safe to use from any thread. A worker starts when it is first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)

    def ask(self, gold: str, answer: str | None, seconds: float, tolerance: float = 0.0) -> bool | None:
        """Whether the two are equal, or without an answer whether the gold can be read. None if time ran out.

        The time counts from when a worker takes the job, so a queue of endless jobs fails nobody behind them.
        """
        worker, result = self._idle.get(), None
        try:
            if worker is None or worker.process.poll() is not None:
                worker = _Worker()
            result = worker.ask(gold, answer, seconds, tolerance)
        finally:
            if worker and result is None:
                worker.kill()
            self._idle.put(None if result is None else worker)
        return result

    def close(self) -> None:
        for worker in list(self._idle.queue):
            if worker:
                worker.kill()


def shared_pool() -> MathPool:
    return _pool_of(os.getpid())  # a forked child must not talk to its parent's workers


@cache
def _pool_of(process: int) -> MathPool:
    pool = MathPool(min(MAX_WORKERS, os.cpu_count() or 1))
    atexit.register(pool.close)
    return pool
