"""One vLLM engine, from the driver's side. It holds nothing that cannot be had again, so a dead one is replaced."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from rlkit.cluster.ray.placement_group import ActorOptions
from rlkit.cluster.ray.workers import Workers
from rlkit.cluster.vllm.actor import EngineOptions, VllmActor
from rlkit.core.batching import cancel_all
from rlkit.core.errors import OutOfMemory, RunError, WorkerLost
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model.spec import SamplerSpec
from rlkit.model.weight_files import weights_digest

SHUTDOWN_SECONDS = 5
ABORT_SECONDS = 5


class EngineGone(Exception):
    """The engine has been ended. What it was asked can be asked again, of the next one."""


@dataclass(eq=False)
class VllmEngine:
    name: str
    spec: SamplerSpec
    options: EngineOptions
    actor_options: ActorOptions
    workers: Workers
    scratch: Path
    actor: Any = None
    loss: WorkerLost | None = None  # of the last actor, until a restart has been spent on it
    load: int = 0  # the sequences that it has been given and has not finished
    places: asyncio.Semaphore = field(init=False)
    digest: str | None = None  # of its model's files, unless all of its weights are sent to it
    _loading: Any = None

    def launch(self) -> None:
        if self.digest and self.digest != weights_digest(self.spec.folder, self.name):
            raise RunError(f"{self.name} cannot be started again: the weights in {self.spec.folder} have changed.")
        # Paused requests hold their places, and an update must still get through.
        actor_options = self.actor_options | {"max_concurrency": 2 * self.spec.max_sequences + 8}
        self.actor = self.workers.spawn(VllmActor, self.name, actor_options)
        self._loading = self.actor.load.remote(self.spec, self.options, self.scratch / uuid.uuid4().hex)

    async def loaded(self) -> None:
        if self._loading:
            await self._result(self._loading, starting=True)
            self._loading = None
            with suppress(WorkerLost):  # the next call finds that out
                await self.workers.adopt(self.actor)

    async def call(self, method: str, *arguments: Any) -> Any:
        if not self.actor or self._loading:
            raise EngineGone
        return await self._result(getattr(self.actor, method).remote(*arguments))

    async def generate(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        """Cancelling this aborts the reply in the engine, which would otherwise go on with it."""
        name = uuid.uuid4().hex
        call = asyncio.ensure_future(self.call("generate", name, request.prompt, seed, sampling, request.images))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            try:
                with suppress(TimeoutError, EngineGone, RunError):  # the next call finds a stalled or dead engine
                    async with asyncio.timeout(ABORT_SECONDS):
                        while not call.done():  # an abort may overtake its request
                            await self.call("abort", name)
                            await asyncio.wait([call], timeout=0.1)
                    request.on_abort(len(call.result().tokens))
            finally:
                await cancel_all([call])
            raise

    def lose(self, loss: WorkerLost | None) -> None:
        self.end(0)
        self.loss = loss

    def end(self, patience: float = SHUTDOWN_SECONDS) -> None:
        if self.actor:
            with suppress(ray.exceptions.RayError):  # one that is dead or stuck is killed all the same
                ray.get(self.actor.shutdown.remote(), timeout=patience)
            self.workers.kill(self.actor)
        self.actor = self._loading = None

    async def _result(self, call: Any, *, starting: bool = False) -> Any:
        """Of the calls that fail together, only the first ends the engine and counts."""
        actor = self.actor
        try:
            return (await self.workers.results({actor: call}, starting=starting))[0]
        except (WorkerLost, OutOfMemory) as error:
            if self.actor is actor:
                self.lose(error if isinstance(error, WorkerLost) else None)  # halving has an end of its own
                if isinstance(error, OutOfMemory):
                    raise
            raise EngineGone from None
