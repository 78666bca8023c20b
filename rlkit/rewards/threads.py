"""Threads for a reward's calls. Unlike an executor's, one that never returns does not keep the process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Threads:
    """A call takes an idle thread or starts one, so the caller limits how many there are."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        if self._idle:
            inbox = self._idle.pop()
        else:
            self._all.append(inbox := SimpleQueue())
            threading.Thread(target=self._work, args=(inbox,), name=self.name, daemon=True).start()
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        inbox.put((call, outcome))
        return outcome

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)

    def _work(self, inbox: _Inbox) -> None:
        while work := inbox.get():
            call, outcome = work
            result: tuple[Any, BaseException | None]
            try:
                result = call(), None
            except BaseException as error:  # as a result, since asyncio passes on neither SystemExit nor StopIteration
                result = None, error
            self._idle.append(inbox)
            outcome.set_result(result)
