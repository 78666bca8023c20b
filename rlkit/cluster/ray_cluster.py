"""The back end on Ray: DeepSpeed ranks that learn, and a vLLM engine that samples.

An engine holds nothing that the learners lack, so a dead one is replaced here. A dead learner raises `WorkerLost`.
"""

import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray

from rlkit.cluster.learner_actor import LearnerActor
from rlkit.cluster.process import usable_cores
from rlkit.cluster.restarts import Restarts
from rlkit.cluster.vllm_actor import VllmActor
from rlkit.cluster.workers import START_SECONDS, Workers
from rlkit.core.errors import ConfigError, OutOfMemory, WorkerLost
from rlkit.core.protocols import Chunks, Completion, ModelName, Outcome, Request, Sample, Sampling, Totals, Update
from rlkit.core.trace import Floats
from rlkit.model.packing import share_out
from rlkit.model.spec import PolicySpec, SamplerSpec

SHUTDOWN_SECONDS = 5


@dataclass(frozen=True)
class Layout:
    learners: int
    zero_stage: int
    plugins: list[str]
    deadline: float
    cores: int = 1  # that each learner reserves


class _EngineLost(WorkerLost):
    pass


@dataclass
class RayCluster:
    workers: Workers
    restarts: Restarts
    scratch: Path
    sampler_spec: SamplerSpec
    learners: list[Any]
    engine: Any = None
    note: str | None = None
    chunks: Chunks = field(init=False)
    _engine_is_current: bool = True
    _engine_loss: WorkerLost | None = None

    @classmethod
    @asynccontextmanager
    async def start(cls, spec: PolicySpec, layout: Layout, restarts: Restarts) -> AsyncIterator["RayCluster"]:
        """Start the actors on the running Ray, and end them afterwards."""
        if (need := layout.learners * layout.cores) > (cores := int(ray.cluster_resources()["CPU"])):
            raise ConfigError(
                f"cluster.learners: {layout.learners} learners need {need} CPU cores, and Ray has {cores}."
            )
        with tempfile.TemporaryDirectory(prefix="rlkit-") as scratch:
            workers = Workers(layout.deadline)
            learners = [workers.spawn(LearnerActor, f"Learner rank {n}", layout.cores) for n in range(layout.learners)]
            cluster = cls(workers, restarts, Path(scratch), spec.for_sampler(), learners)
            try:
                loading = cluster._launch_engine()
                await cluster._join(layout)
                await cluster.load(spec, layout.zero_stage)
                await cluster._await_engine(loading)
                yield cluster
            finally:
                cluster._end_engine(SHUTDOWN_SECONDS)
                for actor in learners:
                    workers.kill(actor)

    async def load(self, spec: PolicySpec, zero_stage: int) -> None:
        self.chunks = Chunks(spec.max_sequences, spec.micro_batch_tokens)
        self.note, *_ = await self._on_all("load", spec, zero_stage, starting=True)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        while True:
            if self._engine_loss:
                self.restarts.spend(self._engine_loss, "Starting another, with the present weights")
                self._engine_loss = None
            with self._surviving_the_engine():
                await self._refresh_engine()
                return await self._on_engine("generate", requests, sampling, self.chunks.max_sequences)

    async def score(self, model: ModelName, samples: list[Sample], with_entropy: bool = False) -> list[Floats]:
        shares = share_out([sample.inputs for sample in samples], len(self.learners))
        rest = with_entropy, self.chunks.micro_batch_tokens
        parts = await self._on_each("score", [(model, [samples[i] for i in share], *rest) for share in shares])
        found = {i: x for share, part in zip(shares, parts, strict=True) for i, x in zip(share, part, strict=True)}
        return [found[index] for index in range(len(samples))]

    async def update(self, update: Update) -> Outcome:
        shares = share_out([sample.inputs for sample in update.samples], len(self.learners))
        updates = [replace(update, samples=[update.samples[index] for index in share]) for share in shares]
        outcomes = await self._on_each("update", [(own, self.chunks.micro_batch_tokens) for own in updates])
        return Outcome(sum((outcome.totals for outcome in outcomes), Totals()), outcomes[0].grad_norm, update.model)

    async def publish(self) -> None:
        """An engine that is found dead is replaced when it is next needed, so the step can end first."""
        self._engine_is_current = False
        with self._surviving_the_engine():
            if self.engine:
                await self._refresh_engine()

    async def resize(self, chunks: Chunks) -> None:
        self.chunks = chunks

    async def save(self, folder: Path, *, weights_only: bool = False) -> None:
        await self._on_all("save", folder.absolute(), weights_only)

    async def restore(self, folder: Path) -> None:
        await self._on_all("restore", folder.absolute())

    async def _join(self, layout: Layout) -> None:
        for actor in self.learners:
            await self.workers.adopt(actor)
        # The ranks meet through a file, since a TCP store would listen on every interface.
        rendezvous, size = (self.scratch / "rendezvous").as_uri(), len(self.learners)
        timeout = timedelta(seconds=2 * max(layout.deadline, START_SECONDS))  # the driver's comes first, and names one
        rest = size, max(1, usable_cores() // size), layout.plugins, timeout
        await self._on_each("join", [(rendezvous, rank, *rest) for rank in range(size)], starting=True)

    def _launch_engine(self) -> Any:
        # It reserves no core: it samples while the learners wait, and waits while they learn.
        self.engine = self.workers.spawn(VllmActor, "The vLLM engine", 0)
        return self.engine.load.remote(self.sampler_spec, usable_cores(), self.scratch / "last-words")

    async def _await_engine(self, loading: Any) -> None:
        with _of_the_engine():
            await self.workers.results({self.engine: loading}, starting=True)
            await self.workers.adopt(self.engine)

    def _end_engine(self, patience: float = 0) -> None:
        if self.engine:
            with suppress(ray.exceptions.RayError):  # one that is dead or stuck is killed all the same
                ray.get(self.engine.shutdown.remote(), timeout=patience)
            self.workers.kill(self.engine)
        self.engine, self._engine_is_current = None, False

    async def _refresh_engine(self) -> None:
        if not self.engine:
            await self._await_engine(self._launch_engine())
        if self._engine_is_current:
            return
        (buckets,) = await self.workers.results({self.learners[0]: self.learners[0].buckets.remote()})
        await self._on_engine("start_update")
        # vLLM may hold a bucket's tensors, mapped from its file, until the rest of their layer arrives.
        for index, names in enumerate(buckets):
            bucket = self.scratch / f"bucket-{index}.safetensors"
            await self._on_all("write_bucket", names, bucket)
            await self._on_engine("receive", bucket)
            bucket.unlink()
        await self._on_engine("finish_update")
        self._engine_is_current = True

    @contextmanager
    def _surviving_the_engine(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemory:  # it spends no restart, since halving has an end of its own
            self._end_engine()
            raise
        except _EngineLost as loss:
            self._end_engine()
            self._engine_loss = loss

    async def _on_engine(self, method: str, *arguments: Any) -> Any:
        with _of_the_engine():
            return (await self.workers.results({self.engine: getattr(self.engine, method).remote(*arguments)}))[0]

    async def _on_all(self, method: str, *arguments: Any, starting: bool = False) -> list[Any]:
        return await self._on_each(method, [arguments] * len(self.learners), starting=starting)

    async def _on_each(self, method: str, arguments: list[Any], *, starting: bool = False) -> list[Any]:
        calls = {a: getattr(a, method).remote(*own) for a, own in zip(self.learners, arguments, strict=True)}
        return await self.workers.results(calls, starting=starting)


@contextmanager
def _of_the_engine() -> Iterator[None]:
    try:
        yield
    except WorkerLost as loss:
        raise _EngineLost(str(loss)) from None
