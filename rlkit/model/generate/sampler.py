"""Sampling in PyTorch, in the learner's process."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlkit.core.errors import OutOfMemory
from rlkit.core.memory import oom_guard
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model.generate import draws
from rlkit.model.generate.cache import PrefixCache
from rlkit.model.generate.decoding import DecodeMethod, Decoding
from rlkit.model.generate.draws import SamplingState
from rlkit.model.generate.prefill import PromptCache
from rlkit.model.policy import BatchLayout, Policy


@dataclass
class Sampler:
    """The policy's weights have the precision of its arithmetic: a CUDA graph cannot rely on autocast's copies."""

    policy: Policy
    stop_ids: frozenset[int]
    max_sequences: int
    prefill_tokens: int
    method: DecodeMethod = field(default_factory=DecodeMethod)
    prefix_cache: PrefixCache = field(default_factory=PrefixCache)
    # By request and seed, the replies that had finished when memory ran out. The retry brings the same requests.
    _rescued: WeakKeyDictionary[Request, dict[int, Completion]] = field(default_factory=WeakKeyDictionary)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        self.prefix_cache.enter(requests[0].session if requests else 0)
        done = {request: self._rescued.pop(request, {}) for request in requests}
        replies = [
            SamplingState(request, seed, request.limit(sampling), self.stop_ids)
            for request in done
            for seed in request.seeds
            if seed not in done[request]
        ]
        try:
            for _ in self.decode(replies, sampling):
                await asyncio.sleep(0)  # let tools, environments and an interrupt run
        except OutOfMemory:
            self._rescued.update(done)
            raise
        finally:
            for reply in (reply for reply in replies if reply.finished):
                done[reply.request][reply.seed] = reply.completion()
        return [[done[request][seed] for seed in request.seeds] for request in requests]

    def decode(self, replies: list[SamplingState], sampling: Sampling) -> Iterator[None]:
        """Finish the replies, yielding now and then. As a decorator, the autograd mode is left at every yield."""
        without_gradients = torch.inference_mode() if self.policy.lean else torch.no_grad()
        if self.policy.rope_switch:
            return without_gradients(self._across)(self.policy.rope_switch, replies, sampling)
        return without_gradients(self._run)(replies, sampling, self.prefix_cache)

    def _run(self, replies: list[SamplingState], sampling: Sampling, prefix_cache: PrefixCache) -> Iterator[None]:
        if replies and self.policy.layout is BatchLayout.PACKED:
            with oom_guard(min(self.max_sequences, len(replies))):
                cache = PromptCache(self.policy, prefix_cache, self.prefill_tokens)
                yield from Decoding(cache, self.method, replies, sampling, self.max_sequences).run()
        else:
            yield from self._stock(replies, sampling)

    def _across(self, switch: int, replies: list[SamplingState], sampling: Sampling) -> Iterator[None]:
        """Under LongRoPE: first the tokens that have the short factors, then the rest, on recomputed keys."""
        short = {reply: min(reply.limit, switch + 1 - len(reply.request.prompt)) for reply in replies}
        yield from self._extend_to(short, sampling, self.prefix_cache)
        long = {reply: reply.limit for reply in replies if not reply.finished}
        yield from self._extend_to(long, sampling, PrefixCache())  # the cached keys have the short factors

    def _extend_to(self, limits: dict[SamplingState, int], sampling: Sampling, cache: PrefixCache) -> Iterator[None]:
        parts = {reply: _remainder(reply, limit) for reply, limit in limits.items() if limit > 0}
        yield from self._run(list(parts.values()), sampling, cache)
        for reply, part in parts.items():
            reply.extend(zip(part.tokens, part.logprobs, strict=True))

    def _stock(self, replies: list[SamplingState], sampling: Sampling) -> Iterator[None]:
        """With transformers' `generate`, one prompt at a time, so that none is padded."""
        for _, run in groupby(replies, lambda reply: reply.request):
            group, size = list(run), self.max_sequences
            for batch in (group[start : start + size] for start in range(0, len(group), size)):
                with oom_guard(len(batch)):
                    self._generate(batch, sampling)
                yield

    def _generate(self, replies: list[SamplingState], sampling: Sampling) -> None:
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


def _remainder(reply: SamplingState, limit: int) -> SamplingState:
    """The rest of a reply up to `limit` tokens, as a reply of its own that continues the same random stream."""
    request = reply.request
    if reply.tokens:
        prompt = np.concatenate([request.prompt, reply.tokens], dtype=request.prompt.dtype)
        request = replace(request, prompt=prompt, seeds=[reply.seed])
    remainder = SamplingState(request, reply.seed, limit - len(reply.tokens), reply.stop_ids)
    remainder.rng.random(len(reply.tokens))
    return remainder
