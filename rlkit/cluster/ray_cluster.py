"""The back end on Ray: DeepSpeed ranks that learn, and a vLLM engine that samples.

A dead learner raises `WorkerLost`.
"""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray

from rlkit.cluster.learner_actor import LearnerActor
from rlkit.cluster.process import usable_cores
from rlkit.cluster.restarts import Restarts
from rlkit.cluster.vllm_engine import VllmEngine
from rlkit.cluster.workers import START_SECONDS, Workers
from rlkit.core.errors import ConfigError
from rlkit.core.protocols import (
    Chunks,
    Completion,
    ModelName,
    Outcome,
    Request,
    Sample,
    Sampling,
    Totals,
    Update,
    sequences_of,
)
from rlkit.core.trace import Floats
from rlkit.model.packing import share_out
from rlkit.model.spec import PolicySpec, SamplerSpec


@dataclass(frozen=True)
class Layout:
    learners: int
    zero_stage: int
    plugins: list[str]
    deadline: float
    cores: int = 1  # that each learner reserves


@dataclass
class RayCluster:
    workers: Workers
    scratch: Path
    learners: list[Any]
    engine: VllmEngine = field(init=False)
    named: dict[str, VllmEngine] = field(init=False)  # further engines, whose weights never change
    chunks: Chunks = field(init=False)
    note: str | None = None

    @classmethod
    @asynccontextmanager
    async def start(
        cls, spec: PolicySpec, layout: Layout, restarts: Restarts, named: dict[str, SamplerSpec] | None = None
    ) -> AsyncIterator["RayCluster"]:
        """Start the actors on the running Ray, and end them afterwards."""
        if (need := layout.learners * layout.cores) > (cores := int(ray.cluster_resources()["CPU"])):
            raise ConfigError(
                f"cluster.learners: {layout.learners} learners need {need} CPU cores, and Ray has {cores}."
            )
        with tempfile.TemporaryDirectory(prefix="rlkit-") as scratch:
            workers = Workers(layout.deadline)
            learners = [workers.spawn(LearnerActor, f"Learner rank {n}", layout.cores) for n in range(layout.learners)]
            cluster = cls(workers, Path(scratch), learners)
            shared = workers, restarts, cluster.scratch
            cluster.engine = VllmEngine("The vLLM engine", spec.for_sampler(), *shared, cluster._send_weights)
            cluster.named = {n: VllmEngine(f"The engine of '{n}'", own, *shared) for n, own in (named or {}).items()}
            engines = [cluster.engine, *cluster.named.values()]
            try:
                for engine in engines:
                    engine.launch()
                await cluster._join(layout)
                await cluster.load(spec, layout.zero_stage)
                for engine in engines:
                    await engine.ready()
                yield cluster
            finally:
                for engine in engines:
                    engine.end()
                for actor in learners:
                    workers.kill(actor)

    async def load(self, spec: PolicySpec, zero_stage: int) -> None:
        await self.resize(Chunks(spec.max_sequences, spec.micro_batch_tokens))
        self.note, *_ = await self._on_all("load", spec, zero_stage, starting=True)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        return await self.engine.generate(requests, sampling)

    async def score(self, model: ModelName, samples: list[Sample], with_entropy: bool = False) -> list[Floats]:
        shares = share_out([sample.inputs for sample in samples], len(self.learners))
        rest = with_entropy, self.chunks.micro_batch_tokens
        parts = await self._on_each("score", [(model, [samples[i] for i in share], *rest) for share in shares])
        found = {i: x for share, part in zip(shares, parts, strict=True) for i, x in zip(share, part, strict=True)}
        return [found[index] for index in range(len(samples))]

    async def update(self, update: Update) -> Outcome:
        traces = sequences_of(update.samples)
        longest = [max((update.samples[index].inputs for index in own), key=len) for own in traces]
        shares = [[i for trace in share for i in traces[trace]] for share in share_out(longest, len(self.learners))]
        updates = [replace(update, samples=[update.samples[index] for index in share]) for share in shares]
        outcomes = await self._on_each("update", [(own, self.chunks.micro_batch_tokens) for own in updates])
        return Outcome(sum((outcome.totals for outcome in outcomes), Totals()), outcomes[0].grad_norm, update.model)

    async def publish(self) -> None:
        await self.engine.publish()

    async def resize(self, chunks: Chunks) -> None:
        self.chunks = chunks
        await self.engine.resize(chunks)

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

    async def _send_weights(self) -> None:
        (buckets,) = await self.workers.results({self.learners[0]: self.learners[0].buckets.remote()})
        await self.engine.call("start_update")
        # vLLM may hold a bucket's tensors, mapped from its file, until the rest of their layer arrives.
        for index, names in enumerate(buckets):
            bucket = self.scratch / f"bucket-{index}.safetensors"
            await self._on_all("write_bucket", names, bucket)
            await self.engine.call("receive", bucket)
            bucket.unlink()
        await self.engine.call("finish_update")

    async def _on_all(self, method: str, *arguments: Any, starting: bool = False) -> list[Any]:
        return await self._on_each(method, [arguments] * len(self.learners), starting=starting)

    async def _on_each(self, method: str, arguments: list[Any], *, starting: bool = False) -> list[Any]:
        calls = {a: getattr(a, method).remote(*own) for a, own in zip(self.learners, arguments, strict=True)}
        return await self.workers.results(calls, starting=starting)
