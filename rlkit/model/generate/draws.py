"""Choosing tokens on the device, and keeping what was chosen."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rlkit.core.errors import CorruptWeights
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.model.device import upload

BLOCK = 128  # tokens of the vocabulary
_BELOW_ONE = 1 - 1e-12


@dataclass(eq=False)
class SamplingState:
    """One reply in progress. Its tokens are drawn by inverse CDF, from uniforms that its seed alone decides."""

    request: Request
    seed: int
    limit: int
    stop_ids: frozenset[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    aborted: bool = False

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.stop_ids

    @property
    def finished(self) -> bool:
        return self.aborted or self.stopped or len(self.tokens) == self.limit

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def extend(self, drawn: Iterable[tuple[float, float]]) -> None:
        """Append (token, log-prob) pairs. Those drawn after the reply has finished are dropped."""
        for token, logprob in drawn:
            if self.finished:
                return
            if not math.isfinite(logprob):
                raise CorruptWeights("The model's logits are not finite: it has diverged, or its weights are damaged.")
            self.tokens.append(int(token))
            self.logprobs.append(logprob)

    def completion(self) -> Completion:
        return Completion(np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32), self.stopped)


def next_uniforms(replies: list[SamplingState], count: int, device: torch.device) -> Tensor:
    """[count, replies], in fp64. MPS has none, so its draws are finished on the CPU."""
    uniforms: NDArray[np.float64] = np.stack([reply.rng.random(count) for reply in replies], 1)
    return upload(uniforms, torch.device("cpu") if device.type == "mps" else device, torch.float64)


def draw(logits: Tensor, sources: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """For each reply i, a token from logits[sources[i]] and its log-prob. The host does not wait for the device."""
    if sampling.temperature == 0:
        logprobs = logits.float().log_softmax(-1)
        tokens = logprobs.argmax(-1)[sources]
    else:
        scaled = logits if sampling.temperature == 1 else logits.float() / sampling.temperature
        logprobs = _nucleus(scaled.log_softmax(-1, dtype=torch.float32), sampling.top_p)
        tokens = _inverse_cdf(logprobs.exp(), sources, uniforms)
    return tokens, logprobs[sources, tokens]


def record(replies: list[SamplingState], drawn: list[tuple[Tensor, Tensor]]) -> None:
    """Add these draws to their replies, in one transfer. fp32 holds any token id below 2**24 exactly."""
    tokens, logprobs = (torch.stack(each, 1) for each in zip(*drawn, strict=True))
    for reply, own in zip(replies, torch.stack([tokens.float(), logprobs], 2).tolist(), strict=True):
        reply.extend(own)


def _nucleus(logprobs: Tensor, top_p: float) -> Tensor:
    """Keep the fewest most likely tokens that hold `top_p` of the mass, and renormalise."""
    if top_p == 1:
        return logprobs
    ranked, order = logprobs.exp().sort(-1, descending=True)
    cut = ranked.cumsum(-1) - ranked >= top_p
    return logprobs.masked_fill(torch.empty_like(cut).scatter_(1, order, cut), -torch.inf).log_softmax(-1)


def _inverse_cdf(probabilities: Tensor, sources: Tensor, uniforms: Tensor) -> Tensor:
    """First a block of the vocabulary, then a token in it.

    An fp32 running sum cannot resolve a token below 1e-7, and one in fp64 over the whole vocabulary is slow.
    """
    vocabulary = probabilities.shape[1]
    if vocabulary % BLOCK:
        probabilities = F.pad(probabilities, (0, -vocabulary % BLOCK))
    blocks = probabilities.unflatten(1, (-1, BLOCK))
    block, uniforms = _choose(blocks.sum(-1)[sources], uniforms)
    within, _ = _choose(blocks[sources, block], uniforms)
    return (block * BLOCK + within).clamp_(max=vocabulary - 1)


def _choose(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of each row in which its uniform falls, and where in that interval, which is uniform again."""
    wide = masses.to(uniforms.device).double()
    ends = wide.cumsum(-1)
    points = uniforms.clamp(0, _BELOW_ONE)[:, None] * ends[:, -1:]
    chosen = torch.searchsorted(ends, points, right=True).clamp_(max=ends.shape[1] - 1)  # if the masses are NaN
    where = 1 - (ends.gather(1, chosen) - points) / wide.gather(1, chosen)
    return chosen[:, 0].to(masses.device), where[:, 0]
