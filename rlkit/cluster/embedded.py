"""The back end in one process. Sampler and learner share their weights, so there is nothing to publish."""

import gc
from pathlib import Path

import torch

from rlkit.cluster.process import keep_freed_memory, release_freed_memory
from rlkit.core.errors import OutOfMemory
from rlkit.core.protocols import Chunks, Completion, ModelName, Outcome, Request, Sample, Sampling, Update
from rlkit.core.trace import Floats
from rlkit.model.engine import LocalEngine
from rlkit.model.learners import Learners
from rlkit.model.sampler import Sampler
from rlkit.model.spec import PolicySpec


class EmbeddedCluster:
    def __init__(self, spec: PolicySpec, device: str) -> None:
        if device == "cpu":
            keep_freed_memory()
        self.learners = Learners(spec, torch.device(device), lambda policy: LocalEngine(policy, spec), cast=spec.frozen)
        policy, self.note = self.learners.policy.policy, self.learners.note
        self.sampler = Sampler(policy, spec.stop_ids, spec.max_sequences, spec.micro_batch_tokens)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        try:
            return await self.sampler.generate(requests, sampling)
        except OutOfMemory:
            self.sampler.histories.clear()
            raise

    async def score(self, model: ModelName, samples: list[Sample], with_entropy: bool = False) -> list[Floats]:
        return self.learners.score(model, samples, with_entropy)

    async def update(self, update: Update) -> Outcome:
        self.sampler.histories.clear()
        try:
            return self.learners.update(update)
        finally:
            self.learners.by_name[update.model].policy.zero_grad()

    async def publish(self) -> None:
        pass

    async def resize(self, chunks: Chunks) -> None:
        self.sampler.max_sequences = chunks.max_sequences
        self.sampler.prefill_tokens = chunks.micro_batch_tokens
        self.learners.resize(chunks.micro_batch_tokens)

    async def save(self, folder: Path, *, weights_only: bool = False) -> None:
        self.learners.save(folder, weights_only=weights_only)

    async def restore(self, folder: Path) -> None:
        self.sampler.histories.clear()
        self.learners.restore(folder)

    def close(self) -> None:
        del self.learners, self.sampler
        gc.collect()
        release_freed_memory()
