"""Choosing the next token of each row, and keeping what was chosen."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlkit.core.errors import Unsound
from rlkit.core.protocols import Completion, Request, Sampling

Rows = NDArray[np.int64]


class Draws:
    """The completions of one batch. Row i is sampled by inverse CDF from uniforms that seed i alone decides."""

    def __init__(self, requests: list[Request], sampling: Sampling, stop_ids: frozenset[int]) -> None:
        seeds = [seed for request in requests for seed in request.seeds]
        self.limits = np.array([request.limit(sampling) for request in requests for _ in request.seeds])
        self.sampling, self.stop_ids = sampling, list(stop_ids)
        self.uniforms = np.stack([np.random.default_rng(seed).random(self.limits.max()) for seed in seeds])
        self.tokens = np.zeros(self.uniforms.shape, dtype=np.int32)
        self.logprobs = np.zeros(self.uniforms.shape, dtype=np.float32)
        self.lengths = np.zeros(len(seeds), dtype=np.int64)
        self.finished = np.zeros(len(seeds), dtype=bool)

    def draw(self, rows: Rows, logits: Tensor) -> Tensor:
        """Add a token to each of these unfinished rows, given their [rows, vocabulary] logits."""
        at = rows, self.lengths[rows]
        if self.sampling.temperature == 0:
            logprobs = logits.float().log_softmax(-1)
            tokens = logprobs.argmax(-1)
        else:
            logprobs = _nucleus((logits.float() / self.sampling.temperature).log_softmax(-1), self.sampling.top_p)
            tokens = _inverse_cdf(logprobs, self.uniforms[at])
        self.tokens[at] = tokens.cpu().numpy()
        self.logprobs[at] = logprobs.gather(1, tokens[:, None])[:, 0].cpu().numpy()
        if not np.isfinite(self.logprobs[at]).all():
            raise Unsound("The model's logits are not finite: it has diverged, or its weights are damaged.")
        self.lengths[rows] += 1
        self.finished[rows] = np.isin(self.tokens[at], self.stop_ids) | (self.lengths[rows] == self.limits[rows])
        return tokens

    def completions(self) -> list[Completion]:
        return [
            Completion(tokens[:length].copy(), logprobs[:length].copy(), int(tokens[length - 1]) in self.stop_ids)
            for tokens, logprobs, length in zip(self.tokens, self.logprobs, self.lengths, strict=True)
        ]


def _nucleus(logprobs: Tensor, top_p: float) -> Tensor:
    """Keep the fewest most likely tokens that hold `top_p` of the mass, and renormalise."""
    if top_p == 1:
        return logprobs
    ranked, order = logprobs.exp().sort(-1, descending=True)
    cut = ranked.cumsum(-1) - ranked >= top_p
    return logprobs.masked_fill(torch.empty_like(cut).scatter_(1, order, cut), -torch.inf).log_softmax(-1)


def _inverse_cdf(logprobs: Tensor, uniforms: NDArray[np.float64]) -> Tensor:
    # In fp32 the sum cannot resolve a token below 1e-7, and a large vocabulary has many. MPS has no fp64.
    cdf = (logprobs.cpu() if logprobs.device.type == "mps" else logprobs).exp().cumsum(-1, dtype=torch.float64)
    points = torch.as_tensor(uniforms, device=cdf.device)[:, None] * cdf[:, -1:]
    return torch.searchsorted(cdf, points, right=True)[:, 0].clamp_(max=cdf.shape[1] - 1).to(logprobs.device)
