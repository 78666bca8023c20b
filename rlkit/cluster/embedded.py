"""The back end in one process. Sampler and learner share their weights, so there is nothing to publish."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rlkit.cluster.process import keep_freed_memory
from rlkit.core.errors import RunError
from rlkit.core.protocols import Completion, ModelName, Outcome, Request, Sample, Sampling, Update
from rlkit.core.trace import Floats
from rlkit.model.learner import Learner, LocalEngine
from rlkit.model.loading import frozen_copy, load_policy, save_model
from rlkit.model.sampler import Sampler
from rlkit.model.spec import PolicySpec


@contextmanager
def _advice(keys: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(f"The device ran out of memory. Lower {keys}. ({str(error).partition('. If')[0]})") from None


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
        with _advice("rollout.max_sequences or rollout.max_response_tokens"):
            return self.sampler.generate(requests, sampling)

    async def score(self, model: ModelName, samples: list[Sample]) -> list[Floats]:
        with _advice("trainer.micro_batch_tokens"):
            return self.learner.score(model, samples)

    async def update(self, update: Update) -> Outcome:
        with _advice("trainer.micro_batch_tokens or rollout.max_response_tokens"):
            return self.learner.update(update)

    async def publish(self) -> None:
        pass

    async def export(self, folder: Path) -> None:
        save_model(self.learner.policy.model, folder)
