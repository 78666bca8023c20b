"""One learner rank, as a Ray actor. The driver calls every rank with the same method at the same time."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from rlkit.cluster.process import keep_freed_memory
from rlkit.core.errors import WorkerLost
from rlkit.core.memory import first_sentences
from rlkit.core.plugins import load_plugins
from rlkit.core.protocols import ModelName, Outcome, Sample, Update
from rlkit.core.trace import Floats
from rlkit.model.learner import Learner
from rlkit.model.loading import frozen_copy, load_policy
from rlkit.model.policy import Policy
from rlkit.model.shards import buckets, write_tensors
from rlkit.model.spec import PolicySpec


class LearnerActor:
    def join(
        self, rendezvous: str, rank: int, world_size: int, threads: int, plugins: list[str], timeout: timedelta
    ) -> None:
        """Import the plugins, so that a missing one fails before a model loads, and meet the other ranks."""
        load_plugins(plugins)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), DS_ACCELERATOR="cpu")
        torch.set_num_threads(threads)
        keep_freed_memory()
        from rlkit.cluster import deepspeed_engine  # DeepSpeed picks its accelerator as it is imported

        self.agreement = deepspeed_engine.join(rendezvous, rank, world_size, timeout)

    def is_waiting(self) -> bool:
        """For other ranks. This is called from a thread of its own."""
        return hasattr(self, "agreement") and self.agreement.waiting

    def load(self, spec: PolicySpec, zero_stage: int) -> str | None:
        from rlkit.cluster.deepspeed_engine import DeepSpeedEngine

        self.spec, self._tangled = spec, False
        with self.agreement.together():
            policy, note = self._load_policy()
            reference = frozen_copy(policy) if spec.with_reference else None
            self.engine = DeepSpeedEngine(policy, spec, zero_stage, self.agreement)
        self.learner = Learner(policy, reference, self.engine, spec.objective, spec.micro_batch_tokens)
        return note

    def score(self, model: ModelName, samples: list[Sample], micro_batch_tokens: int) -> list[Floats]:
        with self._together():
            self.learner.micro_batch_tokens = micro_batch_tokens
            return self.learner.score(model, samples)

    def update(self, update: Update, micro_batch_tokens: int) -> Outcome:
        with self._together():
            self.learner.micro_batch_tokens = micro_batch_tokens
            return self.learner.update(update)

    def save(self, folder: Path, weights_only: bool) -> None:
        with self._together():
            self.learner.save(folder, weights_only=weights_only)

    def restore(self, folder: Path) -> None:
        with self._together():
            self.learner.restore(folder)

    def buckets(self) -> list[list[str]]:
        return buckets(self.learner.policy)

    def write_bucket(self, names: list[str], path: Path) -> None:
        with self._together():
            parameters = {name: self.learner.policy.model.get_parameter(name) for name in names}
            with self.engine.gathered(list(parameters.values())):
                weights = {} if self.engine.rank else {name: p.detach().clone() for name, p in parameters.items()}
            if weights:
                write_tensors(weights, path)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """The engine is renewed at the call after a failure, when the exception no longer holds the pass's tensors."""
        with self.agreement.together():
            if self._tangled:
                self._renew()
            self._tangled = True
            yield
        self._tangled = False

    def _renew(self) -> None:
        from rlkit.cluster.deepspeed_engine import DeepSpeedEngine

        try:
            share, stage, reference = self.engine.dismantle(), self.engine.stage, self.learner.reference
            del self.engine, self.learner
            gc.collect()
            policy, _ = self._load_policy()
            self.engine = DeepSpeedEngine(policy, self.spec, stage, self.agreement)
            self.engine.take_over(share)
        except Exception as error:
            raise WorkerLost(f"A learner could not recover from a failure ({first_sentences(error)})") from error
        self.learner = Learner(policy, reference, self.engine, self.spec.objective, self.spec.micro_batch_tokens)

    def _load_policy(self) -> tuple[Policy, str | None]:
        policy, note = load_policy(self.spec, torch.device("cpu"))
        for parameter in policy.parameters():  # not the buffers: rotary frequencies need fp32
            parameter.data = parameter.data.to(policy.dtype)
        return policy, note
