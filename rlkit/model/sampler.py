"""Sampling in PyTorch, from the learner's own weights."""

import asyncio
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlkit.core.images import keyed
from rlkit.core.memory import chunk_of
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model.attention import TreeAttention
from rlkit.model.cache import GroupCache
from rlkit.model.draws import Draws
from rlkit.model.histories import Histories
from rlkit.model.policy import Layout, Policy


@dataclass
class Sampler:
    policy: Policy
    stop_ids: frozenset[int]
    max_sequences: int
    prefill_tokens: int
    histories: Histories = field(default_factory=Histories)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        completions: list[Completion] = []
        self.histories.enter(requests[0].session if requests else 0)
        with torch.no_grad(), self.policy.autocast():
            for batch in self._batches(requests):
                draws = Draws(batch, sampling, self.stop_ids)
                with chunk_of(len(draws.finished)):
                    await (self._decode if self.policy.layout is Layout.PACKED else self._decode_stock)(batch, draws)
                completions += draws.completions()
        remaining = iter(completions)
        return [list(islice(remaining, len(request.seeds))) for request in requests]

    def _batches(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Up to `max_sequences` rows; only a larger group is divided. Without packing one prompt, so none is padded."""
        cap = self.max_sequences
        parts = [replace(r, seeds=r.seeds[at : at + cap]) for r in requests for at in range(0, len(r.seeds), cap)]
        size = cap // max((len(part.seeds) for part in parts), default=1) if self.policy.layout is Layout.PACKED else 1
        return (parts[start : start + size] for start in range(0, len(parts), size))

    async def _pause(self) -> None:
        """Let tools, environments and a stop have their turn, outside this one's modes."""
        kind = self.policy.device.type
        with torch.enable_grad(), torch.autocast(kind, enabled=False):
            await asyncio.sleep(0)

    async def _decode(self, requests: list[Request], draws: Draws) -> None:
        policy, sizes = self.policy, [len(request.seeds) for request in requests]
        output_layer = policy.model.get_output_embeddings()
        lengths = np.array([len(request.prompt) for request in requests])
        starts = lengths + self._shifts(requests)
        cache = GroupCache(lengths, sum(sizes), int(draws.limits.max()), policy.device)
        hidden = await self._prefill(requests, cache)
        rows, places = np.arange(sum(sizes)), np.repeat(np.arange(len(sizes)), sizes)  # of the unfinished rows
        while True:
            draws.draw(rows, output_layer(hidden)[places])
            finished = draws.finished[rows]
            for row, place in zip(rows[finished], places[finished], strict=True) if self.histories.session else ():
                request = requests[cache.owners[place]]
                seen = keyed(request.prompt, request.images), draws.tokens[row, : cache.length]
                self.histories.keep(np.concatenate(seen), cache.history(place), 2 * self.max_sequences)
            await self._pause()
            if finished.all():
                return
            rows, places = rows[~finished], places[~finished]
            steps, step_of = np.unique(np.c_[places, draws.tokens[rows, cache.length]], axis=0, return_inverse=True)
            with torch.inference_mode() if policy.lean else nullcontext():  # autocast would not reuse its casts
                moved = cache.regroup(steps[:, 0], len(rows))
                places, tokens = moved[step_of.ravel()], policy.tensor(steps[np.argsort(moved), 1:])
                hidden = policy.hidden(tokens, policy.tensor(starts[cache.owners, None] + cache.length), cache.attend)[
                    :, 0
                ]
            cache.length += 1

    async def _prefill(self, requests: list[Request], cache: GroupCache) -> Tensor:
        """Fill the cache, computing what prompts share once, and return each prompt's last hidden state."""
        policy, prompts = self.policy, [keyed(request.prompt, request.images) for request in requests]
        known = [self.histories.longest(prompt) for prompt in prompts]
        # A history is of use if it has all the prompt's pictures.
        least, shifts = [r.images[-1].stop if r.images else 1 for r in requests], self._shifts(requests)
        resumed = [index for index, (size, _) in enumerate(known) if size >= least[index]]
        fresh = sorted(set(range(len(prompts))) - set(resumed))
        last: dict[int, Tensor] = {}
        for batch in policy.batches([prompts[index] for index in fresh], self.prefill_tokens):
            indices = [fresh[place] for place in batch]
            tree = policy.pack([requests[i].prompt for i in indices], [requests[i].images for i in indices])
            attend = cache.prefilling(indices, tree, TreeAttention(tree, policy.device, policy.dtype))
            hidden = policy.tree_hidden(tree, attend)[[int(path[-1]) for path in tree.paths]]
            last.update(zip(indices, hidden, strict=True))
            await self._pause()
        while resumed:
            ends = np.cumsum([len(prompts[index]) - known[index][0] for index in resumed])
            count = max(1, int(np.searchsorted(ends, self.prefill_tokens, side="right")))
            indices, resumed = resumed[:count], resumed[count:]
            tokens = np.concatenate([prompts[index][known[index][0] :] for index in indices])
            positions = np.concatenate([np.arange(known[i][0], len(prompts[i])) + shifts[i] for i in indices])
            attend = cache.continuing([(i, known[i][0], len(prompts[i]), known[i][1]) for i in indices])
            hidden = policy.hidden(policy.tensor(tokens)[None], policy.tensor(positions)[None], attend)[0]
            last.update(zip(indices, hidden[(ends[:count] - 1).tolist()], strict=True))
            await self._pause()
        return torch.stack([last[index] for index in range(len(prompts))])

    def _shifts(self, requests: list[Request]) -> list[int]:
        return [self.policy.vision.shift(request.images) if self.policy.vision else 0 for request in requests]

    async def _decode_stock(self, requests: list[Request], draws: Draws) -> None:
        """Let transformers run the model and its cache, while `draws` dictates every token."""
        (request,), model = requests, self.policy.model

        def dictate(_: Tensor, logits: Tensor) -> Tensor:
            rows = np.flatnonzero(~draws.finished)
            scores = torch.zeros_like(logits)
            scores[rows, draws.draw(rows, logits[rows])] = 1
            return scores

        prompts = self.policy.tensor(request.prompt).repeat(len(request.seeds), 1)
        # transformers fills the gaps in a generation config from the model's, so that one is set aside.
        saved, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=int(draws.limits.max()),
                logits_processor=[dictate],
                stopping_criteria=[
                    lambda *_, **__: torch.tensor(draws.finished, device=prompts.device).all().expand(len(prompts))
                ],
            )
        finally:
            model.generation_config = saved
        await self._pause()
