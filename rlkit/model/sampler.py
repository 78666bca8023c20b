"""Sampling in PyTorch, in the learner's process."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlkit.core.errors import OutOfMemory
from rlkit.core.memory import chunk_of
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model import draws
from rlkit.model.decoding import DecodeMethod, Decoding
from rlkit.model.draws import Reply
from rlkit.model.histories import Histories
from rlkit.model.policy import Layout, Policy
from rlkit.model.prefill import PromptCache


@dataclass
class Sampler:
    """The policy's weights have the precision of its arithmetic: a CUDA graph cannot rely on autocast's copies."""

    policy: Policy
    stop_ids: frozenset[int]
    max_sequences: int
    prefill_tokens: int
    method: DecodeMethod = field(default_factory=DecodeMethod)
    histories: Histories = field(default_factory=Histories)
    # By request and seed, the replies that had finished when memory ran out. The retry brings the same requests.
    _rescued: WeakKeyDictionary[Request, dict[int, Completion]] = field(default_factory=WeakKeyDictionary)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        self.histories.enter(requests[0].session if requests else 0)
        done = {request: self._rescued.pop(request, {}) for request in requests}
        replies = [
            Reply(request, seed, request.limit(sampling), self.stop_ids)
            for request in done
            for seed in request.seeds
            if seed not in done[request]
        ]
        try:
            for _ in self.decode(replies, sampling):
                await asyncio.sleep(0)  # tools, environments and a stop have their turn
        except OutOfMemory:
            self._rescued.update(done)
            raise
        finally:
            for reply in (reply for reply in replies if reply.finished):
                done[reply.request][reply.seed] = reply.completion()
        return [[done[request][seed] for seed in request.seeds] for request in requests]

    def decode(self, replies: list[Reply], sampling: Sampling) -> Iterator[None]:
        """Finish the replies. It yields now and then, outside its own autograd mode."""
        work = (
            self._packed(replies, sampling) if self.policy.layout is Layout.PACKED else self._stock(replies, sampling)
        )
        while replies:
            with torch.inference_mode() if self.policy.lean else torch.no_grad():
                if next(work, StopIteration):
                    return
            yield

    def _packed(self, replies: list[Reply], sampling: Sampling) -> Iterator[None]:
        with chunk_of(min(self.max_sequences, len(replies))):
            cache = PromptCache(self.policy, self.histories, self.prefill_tokens)
            yield from Decoding(cache, self.method, replies, sampling, self.max_sequences).run()

    def _stock(self, replies: list[Reply], sampling: Sampling) -> Iterator[None]:
        """One prompt at a time, so that none is padded."""
        for _, run in groupby(replies, lambda reply: reply.request):
            group, size = list(run), self.max_sequences
            for batch in (group[start : start + size] for start in range(0, len(group), size)):
                with chunk_of(len(batch)):
                    self._generate(batch, sampling)
                yield

    def _generate(self, replies: list[Reply], sampling: Sampling) -> None:
        """Let transformers run the model and its cache, while rlkit dictates every token."""
        model, rows = self.policy.model, self.policy.tensor(range(len(replies)))

        def dictate(_: Tensor, logits: Tensor) -> Tensor:
            drawn = draws.draw(logits, rows, draws.next_uniforms(replies, 1, logits.device)[0], sampling)
            draws.record(replies, [drawn])
            return torch.zeros_like(logits).scatter_(1, drawn[0][:, None], 1)

        def ended(*_: Tensor, **__: object) -> Tensor:
            return torch.full_like(rows, all(reply.finished for reply in replies), dtype=torch.bool)

        prompts = self.policy.tensor(replies[0].request.prompt).repeat(len(replies), 1)
        # transformers fills the gaps in a generation config from the model's, so that one is set aside.
        saved, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=replies[0].limit,
                logits_processor=[dictate],
                stopping_criteria=[ended],
            )
        finally:
            model.generation_config = saved
