"""Noticing that a reward needs the main thread.

Many rewards set a signal as a time limit, as math-verify does. In another thread that raises an error, and code
that catches every error then scores a right answer as wrong. So the attempt itself is watched for.
"""

import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_thread = threading.local()


class NeedsMainThread(Exception):
    pass


@contextmanager
def watching_signals() -> Iterator[None]:
    """`signal.signal` looks this function up on every call, however a module has imported it."""
    original = _signal.signal

    def watched(*arguments: Any) -> Any:
        _thread.set_a_signal = True
        return original(*arguments)

    _signal.signal = watched
    try:
        yield
    finally:
        _signal.signal = original


def off_main_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and throw away its outcome if it tried to set a signal."""
    _thread.set_a_signal = False
    try:
        return function(*arguments)
    finally:
        if _thread.set_a_signal:
            raise NeedsMainThread
