"""Sampling in PyTorch, in the learner's process."""

import asyncio
from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np
import torch

from rlkit.core.batching import SERVER, cancel_all, others_turn
from rlkit.core.errors import OutOfMemory
from rlkit.core.memory import oom_guard
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model.generate.cache import PrefixCache
from rlkit.model.generate.decoding import Arrivals, DecodeMethod, Decoding
from rlkit.model.generate.draws import SamplingState
from rlkit.model.generate.prefill import PromptCache
from rlkit.model.generate.stock import decode_with_generate
from rlkit.model.policy import BatchLayout, Policy

Finished = Generator[list[SamplingState], None, None]  # it yields now and then, with the replies that have just ended


@dataclass(eq=False)
class _Call:
    sampling: Sampling
    owed: dict[SamplingState, None]  # its unfinished replies, in order
    done: dict[Request, dict[int, Completion]]  # by seed
    ended: asyncio.Future[None]

    def deliver(self, reply: SamplingState) -> None:
        request = reply.request
        del self.owed[reply]
        self.done[request][reply.seed] = completion = reply.completion()
        request.on_reply(request.seeds.index(reply.seed), completion)
        if not (self.owed or self.ended.done()):
            self.ended.set_result(None)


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
    _waiting: deque[_Call] = field(default_factory=deque)
    _server: asyncio.Task[None] | None = None
    _callers: int = 0

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """Its replies join those that are being decoded, if they have the same sampling settings."""
        done = {request: self._rescued.pop(request, {}) for request in requests}
        replies = [
            SamplingState(request, seed, request.limit(sampling), self.stop_ids)
            for request in done
            for seed in request.seeds
            if seed not in done[request]
        ]
        if replies:
            await self._served(_Call(sampling, dict.fromkeys(replies), done, asyncio.Future()))
        return [[done[request][seed] for seed in request.seeds] for request in requests]

    async def _served(self, call: _Call) -> None:
        self._waiting.append(call)
        if not self._server or self._server.done():
            self._server = asyncio.create_task(self._serve(), name=SERVER)
        self._callers += 1
        try:
            await call.ended
        except OutOfMemory:
            self._rescued.update(call.done)
            raise
        finally:
            for reply in call.owed:
                reply.aborted = True
                reply.request.on_abort(len(reply.tokens))
            call.owed.clear()
            self._callers -= 1
            if self._server and not self._callers:  # the cache's memory is free before the learner needs it
                server, self._server, self._waiting = self._server, None, deque()
                await cancel_all([server])

    async def _serve(self) -> None:
        while self._waiting:
            await self._serve_alike(self._waiting[0].sampling)

    async def _serve_alike(self, sampling: Sampling) -> None:
        """Decode the calls at the front of the queue that have these settings, and those that arrive meanwhile."""
        calls: WeakKeyDictionary[SamplingState, _Call] = WeakKeyDictionary()  # an aborted reply just leaves it

        def arrivals() -> list[SamplingState]:
            replies: list[SamplingState] = []
            while self._waiting and self._waiting[0].sampling == sampling:
                call = self._waiting.popleft()
                calls.update(dict.fromkeys(call.owed, call))
                replies += call.owed
            return replies

        try:
            with closing(self.decode(arrivals(), sampling, arrivals)) as decoding:
                for finished in decoding:
                    for reply in (reply for reply in finished if not reply.aborted):
                        calls.pop(reply).deliver(reply)
                    await others_turn()  # for rewards, tools, environments and an interrupt
        except Exception as error:
            failed = list(calls.values())
            if isinstance(error, OutOfMemory):
                error.__traceback__ = None  # its frames hold the cache
                failed += self._waiting  # or they would start at once, before the limit has been lowered
                self._waiting.clear()
            for call in (call for call in failed if not call.ended.done()):
                call.ended.set_exception(error)

    def decode(self, replies: list[SamplingState], sampling: Sampling, arrivals: Arrivals = list) -> Finished:
        """Finish the replies, yielding now and then. As a decorator, the autograd mode is left at every yield."""
        without_gradients = torch.inference_mode() if self.policy.lean else torch.no_grad()
        if self.policy.rope_switch:
            return without_gradients(self._across)(self.policy.rope_switch, replies, sampling)
        return without_gradients(self._run)(replies, sampling, self.prefix_cache, arrivals)

    def _run(
        self, replies: list[SamplingState], sampling: Sampling, prefix_cache: PrefixCache, arrivals: Arrivals = list
    ) -> Finished:
        if self.policy.layout is not BatchLayout.PACKED:
            yield from decode_with_generate(self.policy, replies, sampling, self.max_sequences)
            return
        cache = PromptCache(self.policy, prefix_cache, self.prefill_tokens)
        decoding = Decoding(cache, self.method, sampling, self.max_sequences)
        try:
            with oom_guard(1):
                yield from decoding.run(replies, arrivals)
        except OutOfMemory as error:
            error.sequences = error.size = decoding.most_at_once
            raise

    def _across(self, switch: int, replies: list[SamplingState], sampling: Sampling) -> Finished:
        """Under LongRoPE: first the tokens that have the short factors, then the rest, on recomputed keys."""
        short = {reply: min(reply.limit, switch + 1 - len(reply.request.prompt)) for reply in replies}
        yield from self._extend_to(short, sampling, self.prefix_cache)
        long = {reply: reply.limit for reply in replies if not reply.finished}
        yield from self._extend_to(long, sampling, PrefixCache())  # the cached keys have the short factors

    def _extend_to(self, limits: dict[SamplingState, int], sampling: Sampling, cache: PrefixCache) -> Finished:
        wholes = {_remainder(reply, limit): reply for reply, limit in limits.items() if limit > 0}
        for parts in self._run(list(wholes), sampling, cache):
            for part in parts:
                wholes[part].extend(zip(part.tokens, part.logprobs, strict=True))
            yield [wholes[part] for part in parts if wholes[part].finished]


def _remainder(reply: SamplingState, limit: int) -> SamplingState:
    """The rest of a reply up to `limit` tokens, as a reply of its own that continues the same random stream."""
    request = reply.request
    if reply.tokens:
        prompt = np.concatenate([request.prompt, reply.tokens], dtype=request.prompt.dtype)
        request = replace(request, prompt=prompt, seeds=[reply.seed])
    remainder = SamplingState(request, reply.seed, limit - len(reply.tokens), reply.stop_ids)
    remainder.rng.random(len(reply.tokens))
    return remainder
