"""What a loss is given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0  # exp() of more could overflow, and the gradient of an infinity is NaN even where it is clipped


def bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


@dataclass(frozen=True)
class ClipRange:
    """The ratio is held to [1 - low, 1 + high]."""

    low: float
    high: float


@dataclass(frozen=True)
class LossInputs:
    """The RL tokens of a micro-batch. Every tensor is [tokens], and only `logprobs` carries a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor  # the learner's, before the step's first update; for a replayed trace, the sampler's
    sampler_logprobs: Tensor
    advantages: Tensor
    sequences: Tensor  # the number of each token's sequence, which is never divided between micro-batches
    counts: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> Tensor:
        return bounded(self.logprobs - self.old_logprobs).exp()

    @property
    def sequence_ratio(self) -> Tensor:
        """The geometric mean over the token's sequence. Its gradient is the token's own, so advantages may differ."""
        fixed = self.logprobs.detach()
        mean = self.sequence_sum(fixed - self.old_logprobs) / self.sequence_sum(fixed.new_ones(len(fixed)))
        return (bounded(mean) + (self.logprobs - fixed)).exp()

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its sequence."""
        return values.new_zeros(int(self.sequences.max()) + 1).index_add(0, self.sequences, values)[self.sequences]

    def count(self, metric: str, values: Tensor) -> None:
        """Log the mean of these over the step's tokens."""
        self.counts[metric] = values.sum().item()

    def count_clipped(self, ratio: Tensor, clip: ClipRange) -> None:
        """The tokens whose gradient PPO's clip removes."""
        self.count("clip/low_fraction", (ratio < 1 - clip.low) & (self.advantages < 0))
        self.count("clip/high_fraction", (ratio > 1 + clip.high) & (self.advantages > 0))
