"""The back end in one process.

In fp32, sampler and learner share their weights. In bf16 the sampler has a copy of the trained ones, whose memory it
gives up during updates. If the two are to `overlap`, the sampler always has a copy, and the learner a thread.
"""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from rlkit.core.errors import OutOfMemory
from rlkit.core.memory import oom_guard
from rlkit.core.probes import Probe
from rlkit.core.protocols import BatchLimits, Completion, Request, Sample, Sampling, Update, UpdateResult
from rlkit.core.trace import Floats
from rlkit.model import cpu
from rlkit.model.device import kernel_settings
from rlkit.model.generate.decoding import DecodeMethod
from rlkit.model.generate.sampler import Sampler
from rlkit.model.gpu.kernel_checks import choose_decoding
from rlkit.model.loading import frozen_copy
from rlkit.model.spec import PolicySpec
from rlkit.model.train.engine import Host
from rlkit.model.train.learners import Learners

T = TypeVar("T")


class EmbeddedCluster:
    def __init__(self, spec: PolicySpec, device: str, *, overlap: bool = False) -> None:
        if device == "cpu":
            cpu.keep_freed_memory()
        with kernel_settings() as settings:
            self.learners = Learners(spec, torch.device(device), Host())
            policy, self.notes = self.learners.policy.policy, self.learners.notes
            copied = overlap or (policy.dtype != torch.float32 and policy.trained and spec.samples)
            sampled = frozen_copy(policy, policy.dtype) if copied else policy
            method = choose_decoding(sampled, self.notes.append) if spec.samples else DecodeMethod()
            self._settings = settings.pop_all()
        self.sampler = Sampler(sampled, spec.stop_ids, spec.max_sequences, spec.micro_batch_tokens, method)
        names = policy.trained if copied else []
        self._copies = [(sampled.model.get_parameter(name), policy.model.get_parameter(name)) for name in names]
        self._thread = ThreadPoolExecutor(1, "learner") if overlap else None

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        try:
            with oom_guard(1):
                for copy, weight in (pair for pair in self._copies if not pair[0].numel()):
                    copy.data = weight.detach().to(copy.dtype)
            return await self.sampler.generate(requests, sampling)
        except OutOfMemory:
            self.sampler.prefix_cache.clear()
            raise

    def end_session(self, session: int) -> None:
        self.sampler.prefix_cache.release(session)

    async def score(self, model: str, samples: list[Sample], probe: Probe | None = None) -> list[Floats]:
        return await self._on_learner(self.learners.score, model, samples, probe)

    async def update(self, update: Update) -> UpdateResult:
        self._release_sampler()
        try:
            return await self._on_learner(self.learners.update, update)
        finally:
            self.learners.by_name[update.model].policy.zero_grad()

    async def sync_weights(self) -> None:
        """Rows that are being decoded go on from the keys and values that they have."""
        if self._thread:
            self.sampler.prefix_cache.clear()
            for copy, weight in self._copies:
                copy.copy_(weight.detach())

    async def resize(self, limits: BatchLimits) -> None:
        self.sampler.max_sequences = limits.max_sequences
        self.sampler.prefill_tokens = limits.micro_batch_tokens
        self.learners.resize(limits)

    async def save(self, folder: Path, *, weights_only: bool = False) -> None:
        await self._on_learner(self.learners.save, folder, weights_only)

    async def restore(self, folder: Path) -> None:
        self._release_sampler()
        await self._on_learner(self.learners.restore, folder)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        del self.learners, self.sampler, self._copies
        self._settings.close()
        gc.collect()
        cpu.release_freed_memory()

    def _release_sampler(self) -> None:
        """Before the weights change. A sampler that runs beside the learner goes on until `sync_weights`."""
        if not self._thread:
            self.sampler.prefix_cache.clear()
            for copy, _ in self._copies:
                copy.data = copy.new_empty(0)

    async def _on_learner(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments)) if self._thread else work(*arguments)
