"""One learner rank, as a Ray actor. The driver calls every rank with the same method at the same time."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch

from rlkit.cluster.process import keep_freed_memory
from rlkit.core.errors import WorkerLost
from rlkit.core.memory import first_sentences
from rlkit.core.plugins import load_plugins
from rlkit.core.protocols import ModelName, Outcome, Sample, Update
from rlkit.core.trace import Floats
from rlkit.model.learners import Learners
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
        self.spec, self.stage, self._tangled = spec, zero_stage, False
        with self.agreement.together():
            self._build(spec)
        return self.learners.note

    def score(self, model: ModelName, samples: list[Sample], with_entropy: bool, budget: int) -> list[Floats]:
        with self._together():
            self.learners.resize(budget)
            return self.learners.score(model, samples, with_entropy)

    def update(self, update: Update, budget: int) -> Outcome:
        with self._together():
            self.learners.resize(budget)
            return self.learners.update(update)

    def save(self, folder: Path, weights_only: bool) -> None:
        with self._together():
            self.learners.save(folder, weights_only=weights_only)

    def restore(self, folder: Path) -> None:
        with self._together():
            self.learners.restore(folder)

    def buckets(self) -> list[list[str]]:
        return buckets(self.learners.policy.policy)

    def write_bucket(self, names: list[str], path: Path) -> None:
        with self._together():
            model, engine = self.learners.policy.policy.model, self.engines[0]
            parameters = {name: model.get_parameter(name) for name in names}
            with engine.gathered(list(parameters.values())):
                weights = {} if engine.rank else {name: p.detach().clone() for name, p in parameters.items()}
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
        try:
            shares, reference = [engine.dismantle() for engine in self.engines], self.learners.policy.reference
            del self.engines, self.learners
            gc.collect()
            self._build(replace(self.spec, with_reference=False))
            self.learners.policy.reference = reference
            for engine, share in zip(self.engines, shares, strict=True):
                engine.take_over(share)
        except Exception as error:
            raise WorkerLost(f"A learner could not recover from a failure ({first_sentences(error)})") from error

    def _build(self, spec: PolicySpec) -> None:
        from rlkit.cluster.deepspeed_engine import DeepSpeedEngine

        def make_engine(policy: Policy) -> DeepSpeedEngine:
            self.engines.append(DeepSpeedEngine(policy, spec, self.stage, self.agreement))
            return self.engines[-1]

        self.engines: list[DeepSpeedEngine] = []  # the policy's, then the critic's
        self.learners = Learners(spec, torch.device("cpu"), make_engine, cast=True)
