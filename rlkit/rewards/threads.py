"""Running a user's reward or tool under a time limit, in a thread of its own or on the main thread.

Many rewards set a signal as a time limit, as math-verify does. In another thread that raises an error, and code
that catches every error then scores a right answer as wrong. So the attempt itself is watched for.
"""

import _signal  # type: ignore[import-not-found]
import asyncio
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

# A result and an error. The error travels as a value, since asyncio passes on neither SystemExit nor StopIteration.
Outcome = tuple[Any, BaseException | None]

_thread = threading.local()
_set_signal = _signal.signal
_watchers = 0
_watchers_lock = threading.Lock()
_INTERRUPT = signal.SIGVTALRM  # SIGALRM is the rewards' own
_deadlines: dict[threading.Timer, tuple[float, Callable[[], bool]]] = {}
_earlier_handler: list[Any] = []


class NeedsMainThread(Exception):
    pass


class OutOfTime(BaseException):
    """Not an `Exception`, so that a reward which catches every error does not turn it into a score."""


def in_a_thread(call: Callable[[], Any], name: str) -> Future[Outcome]:
    """Not in a pool, where a call that never returns would hold its worker and keep the process from exiting."""
    outcome: Future[Outcome] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result((call(), None))
        except BaseException as error:
            outcome.set_result((None, error))

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


async def outcome_within(seconds: float, running: Future[Outcome]) -> Outcome:
    """Raises `OutOfTime` if there is none by then. That cancels a coroutine, but a thread is left to finish."""
    ended = asyncio.wrap_future(running)
    try:
        await asyncio.wait([ended], timeout=seconds)
        in_time = running.done()  # not `ended`: the sampler may have kept this loop from hearing of it
    finally:
        ended.cancel()
    if not in_time:
        raise OutOfTime
    return running.result()


def _watched(*arguments: Any) -> Any:
    _thread.set_a_signal = True
    return _set_signal(*arguments)


@contextmanager
def watching_signals() -> Iterator[None]:
    """`signal.signal` looks this function up on every call, however a module has imported it.

    Scorers overlap and end in any order, so the last one to leave puts it back.
    """
    global _watchers
    with _watchers_lock:
        _watchers += 1
        _signal.signal = _watched
    try:
        yield
    finally:
        with _watchers_lock:
            _watchers -= 1
            if not _watchers:
                _signal.signal = _set_signal


def off_main_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and throw away its outcome if it tried to set a signal."""
    _thread.set_a_signal = False
    try:
        return function(*arguments)
    finally:
        if _thread.set_a_signal:
            raise NeedsMainThread


@contextmanager
def interrupting(seconds: float, is_running: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Raise `OutOfTime` in a reward that holds the main thread after so long. Other threads cannot be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _deadlines:
        _earlier_handler.append(signal.signal(_INTERRUPT, _raise_if_late))
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), _INTERRUPT))
    _deadlines[timer] = time.monotonic() + seconds, is_running
    timer.daemon = True
    try:
        timer.start()
        yield
    finally:
        del _deadlines[timer]
        timer.cancel()
        timer.join()  # its signal must not arrive after the handler has gone
        if not _deadlines:
            signal.signal(_INTERRUPT, _earlier_handler.pop() or signal.SIG_DFL)


def _raise_if_late(*_: Any) -> None:
    if any(time.monotonic() >= deadline and is_running() for deadline, is_running in _deadlines.values()):
        raise OutOfTime
