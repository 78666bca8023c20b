"""A vLLM engine, from the driver's side. It holds nothing that cannot be had again, so a dead one is replaced."""

import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from rlkit.cluster.process import usable_cores
from rlkit.cluster.restarts import Restarts
from rlkit.cluster.vllm_actor import VllmActor
from rlkit.cluster.workers import Workers
from rlkit.core.errors import OutOfMemory, WorkerLost
from rlkit.core.protocols import Chunks, Completion, ModelName, Request, Sample, Sampling
from rlkit.core.trace import Floats
from rlkit.model.spec import SamplerSpec

SHUTDOWN_SECONDS = 5


class _Lost(WorkerLost):
    pass


@dataclass
class VllmEngine:
    name: str
    spec: SamplerSpec
    workers: Workers
    restarts: Restarts
    scratch: Path
    feed: Callable[[], Awaitable[None]] | None = None  # sends the present weights, if they are not those of the files
    actor: Any = None
    cap: int = field(init=False)
    _loading: Any = None
    _is_current: bool = True
    _loss: WorkerLost | None = None

    def __post_init__(self) -> None:
        self.cap = self.spec.max_sequences

    def launch(self) -> None:
        # It reserves no core: it works while the learners wait, and waits while they learn.
        self.actor = self.workers.spawn(VllmActor, self.name, 0)
        self._loading = self.actor.load.remote(self.spec, usable_cores(), self.scratch / uuid.uuid4().hex)

    async def ready(self) -> None:
        if not self.actor:
            self.launch()
        if self._loading:
            with _as_the_engines():
                await self.workers.results({self.actor: self._loading}, starting=True)
                await self.workers.adopt(self.actor)
            self._loading = None
        if self.feed and not self._is_current:
            await self.feed()
        self._is_current = True

    def end(self, patience: float = SHUTDOWN_SECONDS) -> None:
        if self.actor:
            with suppress(ray.exceptions.RayError):  # one that is dead or stuck is killed all the same
                ray.get(self.actor.shutdown.remote(), timeout=patience)
            self.workers.kill(self.actor)
        self.actor, self._is_current = None, False

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        return await self._request("generate", requests, sampling, self.cap)

    async def score(self, model: ModelName, samples: list[Sample], with_entropy: bool = False) -> list[Floats]:
        """At a temperature of 1."""
        return await self._request("score", samples, self.cap)

    async def resize(self, chunks: Chunks) -> None:
        self.cap = chunks.max_sequences

    async def publish(self) -> None:
        """One that is found dead is replaced when it is next needed, so the step can end first."""
        self._is_current = False
        with self._surviving():
            if self.actor:
                await self.ready()

    async def call(self, method: str, *arguments: Any) -> Any:
        with _as_the_engines():
            return (await self.workers.results({self.actor: getattr(self.actor, method).remote(*arguments)}))[0]

    async def _request(self, method: str, *arguments: Any) -> Any:
        while True:
            if self._loss:
                self.restarts.spend(self._loss, "Starting another, with the present weights")
                self._loss = None
            with self._surviving():
                await self.ready()
                return await self.call(method, *arguments)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemory:  # it spends no restart, since halving has an end of its own
            self.end(0)
            raise
        except _Lost as loss:
            self.end(0)
            self._loss = loss


@contextmanager
def _as_the_engines() -> Iterator[None]:
    try:
        yield
    except WorkerLost as loss:
        raise _Lost(str(loss)) from None
