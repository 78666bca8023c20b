"""The back end on Ray: DeepSpeed ranks that learn, and a vLLM engine that samples."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from rlkit.cluster.learner_actor import LearnerActor
from rlkit.cluster.process import usable_cores
from rlkit.cluster.vllm_actor import VllmActor
from rlkit.core.errors import ConfigError, RunError
from rlkit.core.protocols import Completion, ModelName, Outcome, Request, Sample, Sampling, Totals, Update
from rlkit.core.trace import Floats
from rlkit.model.packing import share_out
from rlkit.model.spec import PolicySpec

SHUTDOWN_SECONDS = 20


@dataclass
class RayCluster:
    learners: list[Any]
    engine: Any
    scratch: Path
    note: str | None = None
    exact_sampler = False

    @classmethod
    @asynccontextmanager
    async def start(
        cls, spec: PolicySpec, learners: int, zero_stage: int, plugins: list[str]
    ) -> AsyncIterator["RayCluster"]:
        """Start the actors on the running Ray, and end them afterwards."""
        if learners > (cores := int(ray.cluster_resources()["CPU"])):
            raise ConfigError(f"cluster.learners: {learners} learners need {learners} CPU cores, and Ray has {cores}.")
        with tempfile.TemporaryDirectory(prefix="rlkit-") as scratch:
            # The engine reserves no core: it samples while the learners wait, and waits while they learn.
            engine = ray.remote(num_cpus=0)(VllmActor).remote()
            cluster = cls(
                [ray.remote(num_cpus=1)(LearnerActor).remote() for _ in range(learners)], engine, Path(scratch)
            )
            try:
                await cluster.join(plugins)
                await asyncio.gather(
                    cluster.load(spec, zero_stage), _results([engine.load.remote(spec.for_sampler(), usable_cores())])
                )
                yield cluster
            finally:
                with suppress(ray.exceptions.RayError):  # an engine that is dead or stuck is killed all the same
                    ray.get(engine.shutdown.remote(), timeout=SHUTDOWN_SECONDS)
                for actor in (engine, *cluster.learners):
                    ray.kill(actor)

    async def join(self, plugins: list[str]) -> None:
        # The ranks meet through a file, since a TCP store would listen on every interface.
        rendezvous, size = (self.scratch / "rendezvous").as_uri(), len(self.learners)
        threads = max(1, usable_cores() // size)
        await _results(
            actor.join.remote(rendezvous, rank, size, threads, plugins) for rank, actor in enumerate(self.learners)
        )

    async def load(self, spec: PolicySpec, zero_stage: int) -> None:
        self.note, *_ = await _results(actor.load.remote(spec, zero_stage) for actor in self.learners)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        (completions,) = await _results([self.engine.generate.remote(requests, sampling)])
        return completions

    async def score(self, model: ModelName, samples: list[Sample]) -> list[Floats]:
        shares = share_out([sample.inputs for sample in samples], len(self.learners))
        parts = await _results(
            actor.score.remote(model, [samples[index] for index in share])
            for actor, share in zip(self.learners, shares, strict=True)
        )
        found = {i: x for share, part in zip(shares, parts, strict=True) for i, x in zip(share, part, strict=True)}
        return [found[index] for index in range(len(samples))]

    async def update(self, update: Update) -> Outcome:
        shares = share_out([sample.inputs for sample in update.samples], len(self.learners))
        outcomes = await _results(
            actor.update.remote(replace(update, samples=[update.samples[index] for index in share]))
            for actor, share in zip(self.learners, shares, strict=True)
        )
        return Outcome(sum((outcome.totals for outcome in outcomes), Totals()), outcomes[0].grad_norm)

    async def publish(self) -> None:
        count, _ = await _results([self.learners[0].bucket_count.remote(), self.engine.start_update.remote()])
        # vLLM may hold a bucket's tensors, mapped from its file, until the rest of their layer arrives.
        for index in range(count):
            bucket = self.scratch / f"bucket-{index}.safetensors"
            await _results(actor.write_bucket.remote(index, bucket) for actor in self.learners)
            await _results([self.engine.receive.remote(bucket)])
            bucket.unlink()
        await _results([self.engine.finish_update.remote()])

    async def export(self, folder: Path) -> None:
        await _results(actor.export.remote(folder) for actor in self.learners)


async def _results(calls: Iterable[Any]) -> list[Any]:
    """Wait for actor calls. The first failure ends the wait, since the other ranks would wait for that one."""
    try:
        return await asyncio.gather(*calls)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RunError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise RunError(f"A Ray worker died: {error}") from error
