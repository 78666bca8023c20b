"""The back end in one process. Sampler and learner share their weights, so there is nothing to publish."""

import gc
from pathlib import Path

import torch

from rlkit.cluster.process import keep_freed_memory, release_freed_memory
from rlkit.core.protocols import Chunks, Completion, ModelName, Outcome, Request, Sample, Sampling, Update
from rlkit.core.trace import Floats
from rlkit.model.engine import LocalEngine
from rlkit.model.learner import Learner
from rlkit.model.loading import frozen_copy, load_policy
from rlkit.model.sampler import Sampler
from rlkit.model.spec import PolicySpec


class EmbeddedCluster:
    def __init__(self, spec: PolicySpec, device: str) -> None:
        if device == "cpu":
            keep_freed_memory()
        policy, self.note = load_policy(spec, torch.device(device))
        reference = frozen_copy(policy) if spec.with_reference else None
        self.learner = Learner(policy, reference, LocalEngine(policy, spec), spec.objective, spec.micro_batch_tokens)
        self.sampler = Sampler(policy, spec.stop_ids, spec.max_sequences, spec.micro_batch_tokens)
        self.exact_sampler = spec.precision == "fp32"

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        return self.sampler.generate(requests, sampling)

    async def score(self, model: ModelName, samples: list[Sample]) -> list[Floats]:
        return self.learner.score(model, samples)

    async def update(self, update: Update) -> Outcome:
        try:
            return self.learner.update(update)
        finally:
            self.learner.policy.zero_grad()

    async def publish(self) -> None:
        pass

    async def resize(self, chunks: Chunks) -> None:
        self.sampler.max_sequences = chunks.max_sequences
        self.sampler.prefill_tokens = self.learner.micro_batch_tokens = chunks.micro_batch_tokens

    async def save(self, folder: Path, *, weights_only: bool = False) -> None:
        self.learner.save(folder, weights_only=weights_only)

    async def restore(self, folder: Path) -> None:
        self.learner.restore(folder)

    def close(self) -> None:
        del self.learner, self.sampler
        gc.collect()
        release_freed_memory()
