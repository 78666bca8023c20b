"""Calling Ray actors so that no call waits for ever, and ending them so that no process is left."""

import asyncio
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray

from rlkit.cluster.deepspeed.failure_sync import PeerFailed
from rlkit.cluster.process import kill_all, with_descendants
from rlkit.core.batching import all_of
from rlkit.core.errors import OutOfMemory, RunError, WorkerLost

START_SECONDS = 1800  # the least that loading a model is given
ANSWER_SECONDS = 10


@dataclass
class Workers:
    deadline: float
    names: dict[Any, str] = field(default_factory=dict)
    _processes: dict[Any, list[psutil.Process]] = field(default_factory=dict)

    def spawn(self, kind: type, name: str, actor_options: dict[str, Any]) -> Any:
        """The `watch` group has a thread of its own, which answers while the actor works."""
        actor = ray.remote(**actor_options, concurrency_groups={"watch": 1})(kind).remote()
        self.names[actor] = name
        return actor

    async def adopt(self, actor: Any) -> None:
        """Note the processes that the actor has now. Ray cannot end one that is frozen, nor the child of a dead one."""
        place = actor.__ray_call__.remote(lambda _: (socket.gethostname(), os.getpid()))
        ((host, pid),) = await self.results({actor: place}, starting=True)
        with suppress(psutil.Error):
            if host == socket.gethostname():
                self._processes[actor] = with_descendants([psutil.Process(pid)])

    def kill(self, actor: Any) -> None:
        ray.kill(actor)
        kill_all(with_descendants(self._processes.pop(actor, [])))

    async def results(self, calls: dict[Any, Any], *, starting: bool = False) -> list[Any]:
        """The result of each actor's call. A death ends the wait at once, since the others would wait for that one."""
        pending = list(calls)
        seconds = max(self.deadline, START_SECONDS) if starting else self.deadline

        async def outcome_of(actor: Any) -> Any:
            try:
                outcome = await calls[actor]
            except ray.exceptions.RayTaskError as error:
                outcome = error
            except ray.exceptions.RayError as death:
                raise WorkerLost(f"{self._name(actor)} died ({type(death).__name__})") from None
            pending.remove(actor)
            return outcome

        try:
            async with asyncio.timeout(seconds):
                outcomes = await all_of(map(outcome_of, calls))
        except TimeoutError:
            raise WorkerLost(f"{await self._stalled(pending)} stalled for {seconds:g} s (cluster.deadline)") from None
        if errors := [outcome for outcome in outcomes if isinstance(outcome, ray.exceptions.RayTaskError)]:
            worst = max(errors, key=_gravity)
            raise worst.cause if isinstance(worst.cause, RunError | OSError) else worst from None
        return outcomes

    async def _stalled(self, pending: list[Any]) -> str:
        """Those that are not just waiting for the others. Only learners are called several at a time."""

        async def is_waiting(actor: Any) -> bool:
            with suppress(TimeoutError, ray.exceptions.RayError):
                answer = actor.is_waiting.options(concurrency_group="watch").remote()
                return await asyncio.wait_for(answer, ANSWER_SECONDS)
            return False

        waiting = await asyncio.gather(*map(is_waiting, pending)) if len(pending) > 1 else [False]
        culprits = [actor for actor, waits in zip(pending, waiting, strict=False) if not waits]
        return " and ".join(map(self._name, culprits or pending))

    def _name(self, actor: Any) -> str:
        known = self._processes.get(actor)
        return self.names[actor] + (f" (process {known[0].pid})" if known else "")


def _gravity(error: Any) -> int:
    return 0 if isinstance(error.cause, PeerFailed) else 1 if isinstance(error.cause, OutOfMemory) else 2
