"""What a learner minimises: the sum of weight x loss over tokens. It is the only part of an algorithm on a worker."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.core.errors import ComponentError, ConfigError, RunError, describe
from rlkit.core.memory import lacks_memory
from rlkit.core.protocols import Sample, Totals
from rlkit.core.registry import Component, stateful
from rlkit.core.state import Stateful

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0  # exp() of more could overflow, and the gradient of an infinity is NaN even where it is clipped


@dataclass(frozen=True)
class ClipRange:
    """The ratio is held to [1 - low, 1 + high]."""

    low: float
    high: float


@dataclass(frozen=True)
class LossInputs:
    """The RL tokens of a micro-batch. Every tensor is [tokens], and only `logprobs` carries a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor  # the learner's, before the step's first update
    sampler_logprobs: Tensor
    advantages: Tensor

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """exp(-d) + d - 1 for d = log p - log p_ref: an estimate of KL(p || p_ref) that is never negative."""
    d = (logprobs - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (-d).expm1() + d


@dataclass(frozen=True)
class PolicyObjective:
    """sum(rl_weight * (loss + kl_coef * k3)) - sum(ce_weight * log p)."""

    loss: Component
    clip: ClipRange

    @property
    def stateful(self) -> dict[str, Stateful]:
        return stateful([self.loss])

    def __call__(
        self, logprobs: Tensor, entropy: Tensor, samples: list[Sample], kl_coef: float
    ) -> tuple[Tensor, Totals]:
        def joined(arrays: Iterable[Any]) -> Tensor:
            return logprobs.new_tensor(np.concatenate(list(arrays)))

        weights = joined(sample.rl_weights for sample in samples)
        sampled = joined(sample.sampled for sample in samples).bool()
        sampler = joined(sample.sampler_logprobs for sample in samples)
        on_policy = samples[0].old_logprobs is None
        old = logprobs.detach() if on_policy else joined(sample.old_logprobs for sample in samples)

        rl = weights != 0
        tokens = LossInputs(logprobs[rl], old[rl], sampler[rl], joined(sample.advantages for sample in samples)[rl])
        total = -(joined(sample.ce_weights for sample in samples) * logprobs).sum()
        kl = total.new_zeros(())
        if rl.any():
            total = total + (weights[rl] * self._token_losses(tokens)).sum()
        if kl_coef:
            divergence = k3(tokens.logprobs, joined(sample.reference_logprobs for sample in samples)[rl])
            total = total + kl_coef * (weights[rl] * divergence).sum()
            kl = divergence.sum()

        ratio = tokens.ratio
        return total, Totals(
            tokens=sampled.sum().item(),
            loss=total.item(),
            kl=kl.item(),
            entropy=entropy[sampled].sum().item(),
            sampler_gap=(logprobs - sampler)[sampled].abs().sum().item(),
            clipped_low=((ratio < 1 - self.clip.low) & (tokens.advantages < 0)).sum().item(),
            clipped_high=((ratio > 1 + self.clip.high) & (tokens.advantages > 0)).sum().item(),
        )

    def _token_losses(self, tokens: LossInputs) -> Tensor:
        try:
            losses = self.loss(tokens, self.clip)
        except Exception as error:
            if isinstance(error, RunError) or lacks_memory(error):
                raise
            raise ComponentError(f"The loss '{self.loss.name}' {describe(error)}") from error
        # A mean would broadcast against the weights, and make the gradient depend on the micro-batch.
        if not isinstance(losses, type(tokens.logprobs)) or losses.shape != tokens.logprobs.shape:
            raise ConfigError(
                f"The loss '{self.loss.name}' must return a tensor with one value for each token, not a sum or mean."
            )
        return losses
