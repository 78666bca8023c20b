"""Sampling in PyTorch, from the learner's own weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from rlkit.core.memory import chunk_of
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model.attention import TreeAttention
from rlkit.model.cache import GroupCache
from rlkit.model.draws import Draws
from rlkit.model.packing import pack
from rlkit.model.policy import Layout, Policy


@dataclass
class Sampler:
    policy: Policy
    stop_ids: frozenset[int]
    max_sequences: int
    prefill_tokens: int

    @torch.no_grad()
    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        completions: list[Completion] = []
        with self.policy.autocast():
            for batch in self._batches(requests):
                draws = Draws([seed for request in batch for seed in request.seeds], sampling, self.stop_ids)
                with chunk_of(len(draws.finished)):
                    (self._decode if self.policy.layout is Layout.PACKED else self._decode_stock)(batch, draws)
                completions += draws.completions()
        remaining = iter(completions)
        return [list(islice(remaining, len(request.seeds))) for request in requests]

    def _batches(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Up to `max_sequences` rows; only a larger group is divided. Without packing one prompt, so none is padded."""
        cap = self.max_sequences
        parts = [Request(r.prompt, r.seeds[at : at + cap]) for r in requests for at in range(0, len(r.seeds), cap)]
        size = cap // max(len(part.seeds) for part in parts) if self.policy.layout is Layout.PACKED else 1
        return (parts[start : start + size] for start in range(0, len(parts), size))

    def _decode(self, requests: list[Request], draws: Draws) -> None:
        policy, sizes = self.policy, [len(request.seeds) for request in requests]
        output_layer = policy.model.get_output_embeddings()
        lengths = np.array([len(request.prompt) for request in requests])
        cache = GroupCache(lengths, sizes, draws.sampling.max_tokens, policy.device)
        logits = output_layer(self._prefill(requests, cache))[cache.owners]
        rows, starts = np.arange(sum(sizes)), np.repeat(lengths, sizes)
        while True:
            tokens = draws.draw(rows, logits)
            if draws.finished.all():
                return
            if len(finished := np.flatnonzero(draws.finished[rows])):
                places = cache.retire(finished)
                rows, tokens = rows[places], tokens[places]
            positions = policy.tensor(starts[rows] + cache.length)
            logits = output_layer(policy.hidden(tokens[:, None], positions[:, None], cache.attend)[:, 0])
            cache.length += 1

    def _prefill(self, requests: list[Request], cache: GroupCache) -> Tensor:
        """Fill the cache, computing what prompts share once, and return each prompt's last hidden state."""
        policy, prompts = self.policy, [request.prompt for request in requests]
        last: dict[int, Tensor] = {}
        for indices in policy.batches(prompts, self.prefill_tokens):
            tree = pack([prompts[index] for index in indices])
            attend = cache.prefilling(indices, tree, TreeAttention(tree, policy.device, policy.dtype))
            hidden = policy.tree_hidden(tree, attend)[[int(path[-1]) for path in tree.paths]]
            last.update(zip(indices, hidden, strict=True))
        return torch.stack([last[index] for index in range(len(prompts))])

    def _decode_stock(self, requests: list[Request], draws: Draws) -> None:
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
                max_new_tokens=draws.sampling.max_tokens,
                logits_processor=[dictate],
                stopping_criteria=[
                    lambda *_, **__: torch.tensor(draws.finished, device=prompts.device).all().expand(len(prompts))
                ],
            )
        finally:
            model.generation_config = saved
