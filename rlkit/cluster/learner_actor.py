"""One learner rank, as a Ray actor. The driver calls every rank with the same method at the same time."""

import os
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlkit.cluster.process import keep_freed_memory
from rlkit.core.plugins import load_plugins
from rlkit.core.protocols import ModelName, Outcome, Sample, Update
from rlkit.core.trace import Floats
from rlkit.model.learner import Learner
from rlkit.model.loading import frozen_copy, load_policy, save_model
from rlkit.model.spec import PolicySpec

BUCKET_ELEMENTS = 1 << 26  # weights are gathered and sent in pieces of about this size


class LearnerActor:
    def join(self, rendezvous: str, rank: int, world_size: int, threads: int, plugins: list[str]) -> None:
        """Import the plugins, so that a missing one fails before a model loads, and meet the other ranks."""
        load_plugins(plugins)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), DS_ACCELERATOR="cpu")
        torch.set_num_threads(threads)
        keep_freed_memory()
        from rlkit.cluster import deepspeed_engine  # DeepSpeed picks its accelerator as it is imported

        deepspeed_engine.join(rendezvous, rank, world_size)
        self.rank = rank

    def load(self, spec: PolicySpec, zero_stage: int) -> str | None:
        from rlkit.cluster.deepspeed_engine import DeepSpeedEngine

        policy, note = load_policy(spec, torch.device("cpu"))
        self.buckets = _buckets({name: p.numel() for name, p in policy.model.named_parameters()})
        for parameter in policy.parameters():  # not the buffers: rotary frequencies need fp32
            parameter.data = parameter.data.to(policy.dtype)
        reference = frozen_copy(policy) if spec.with_reference else None
        self.engine = DeepSpeedEngine(policy, spec, zero_stage)
        self.learner = Learner(policy, reference, self.engine, spec.objective, spec.micro_batch_tokens)
        return note

    def score(self, model: ModelName, samples: list[Sample]) -> list[Floats]:
        return self.learner.score(model, samples)

    def update(self, update: Update) -> Outcome:
        return self.learner.update(update)

    def bucket_count(self) -> int:
        return len(self.buckets)

    def write_bucket(self, index: int, path: Path) -> None:
        weights = self._gather(self.buckets[index])
        if self.rank == 0:
            save_file(weights, path)

    def export(self, folder: Path) -> None:
        weights = {name: weight for bucket in self.buckets for name, weight in self._gather(bucket).items()}
        if self.rank == 0:
            model = self.learner.policy.model
            buffers = {name: value for name, value in model.named_buffers() if name in model.state_dict()}
            save_model(model, folder, weights | buffers)

    def _gather(self, names: list[str]) -> dict[str, Tensor]:
        """On rank 0, copies of these parameters. A tied output layer is in no bucket: its reader ties it again."""
        parameters = [self.learner.policy.model.get_parameter(name) for name in names]
        with self.engine.gathered(parameters):
            return {} if self.rank else {name: p.detach().clone() for name, p in zip(names, parameters, strict=True)}


def _buckets(sizes: dict[str, int]) -> list[list[str]]:
    buckets: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append(name)
        room -= size
    return buckets
