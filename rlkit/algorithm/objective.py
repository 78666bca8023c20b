"""What a learner minimises: the sum of weight x loss over tokens. It is the only part of an algorithm on a worker."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlkit.algorithm.kl import divergence
from rlkit.algorithm.losses import ClipRange, LossInputs, bounded
from rlkit.config.components import Component, stateful
from rlkit.config.settings import KlSettings, MismatchSettings
from rlkit.core.errors import ComponentError, ConfigError, RunError, describe
from rlkit.core.memory import is_out_of_memory
from rlkit.core.protocols import Sample, Totals, Update, indices_by_trace
from rlkit.core.state import Snapshot, Stateful
from rlkit.core.trace import Floats

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PolicyObjective:
    """sum(rl_weight * (mismatch * loss + kl_coef * KL - entropy_coef * entropy)) - sum(ce_weight * log p)."""

    loss: Component
    clip: ClipRange
    kl: KlSettings
    mismatch: MismatchSettings

    @property
    def module(self) -> str:
        return self.loss.target.__module__

    @property
    def stateful(self) -> dict[str, Stateful]:
        return stateful([self.loss])

    def __call__(self, logprobs: Tensor, entropy: Tensor, update: Update) -> tuple[Tensor, Totals]:
        samples = update.samples
        joined = partial(_joined, logprobs)

        def each(values: Iterable[int]) -> Tensor:
            return joined([np.repeat(list(values), [len(sample.targets) for sample in samples])]).long()

        weights, sampled = joined(s.rl_weights for s in samples), joined(s.sampled for s in samples).bool()
        sampler, rl = joined(s.sampler_logprobs for s in samples), weights != 0
        given = joined(s.sampler_logprobs if s.old_logprobs is None else s.old_logprobs for s in samples)
        old = logprobs.detach().where(each(s.old_logprobs is None for s in samples).bool(), given)
        numbers = {index: number for number, own in enumerate(indices_by_trace(samples)) for index in own}
        advantages, sequences = joined(s.advantages for s in samples), each(map(numbers.__getitem__, sorted(numbers)))
        reference = joined(s.reference_logprobs for s in samples)[rl] if self.loss.traits.pairs else None
        tokens = LossInputs(logprobs[rl], old[rl], sampler[rl], advantages[rl], sequences[rl], reference)

        total, kl = -(joined(s.ce_weights for s in samples) * logprobs).sum(), 0.0
        if rl.any():
            losses = self._token_losses(tokens)
            if self.loss.arity > 1 and "clip/low_fraction" not in tokens.counts:
                tokens.count_clipped(tokens.ratio, self.clip)
            if update.correct_mismatch:
                losses = losses * self._mismatch_weights(tokens)
            if update.kl_coef:
                kls = divergence(self.kl.estimator, tokens.logprobs, joined(s.reference_logprobs for s in samples)[rl])
                losses = losses + update.kl_coef * (kls * tokens.ratio if self.kl.by_ratio else kls)
                kl = kls.sum().item()
            if update.entropy_coef:
                losses = losses - update.entropy_coef * entropy[rl]
            total = total + (weights[rl] * losses).sum()

        fresh = sampled & each(not s.off_policy for s in samples).bool()
        return total, Totals(
            tokens=sampled.sum().item(),
            loss=total.item(),
            kl=kl,
            entropy=entropy[sampled].sum().item(),
            fresh_tokens=fresh.sum().item(),
            sampler_gap=(logprobs - sampler)[fresh].abs().sum().item(),
            counts=tokens.counts,
            sequences=len(set(numbers.values())) if sampled.any() else 0,
            sequence_counts=tokens.sequence_counts,
        )

    def totals(self, logprobs: Floats, samples: list[Sample]) -> Totals:
        """On the driver, of log-probs that a learner has scored. It leaves no mark on a loss that has state."""
        import torch

        values, before = torch.from_numpy(logprobs), Snapshot.of(self.stateful)
        _, totals = self(values, torch.zeros_like(values), Update(samples, 0.0))
        before.load_into(self.stateful)
        return totals

    def _mismatch_weights(self, tokens: LossInputs) -> Tensor:
        """p_old / p_sampler, of the token or of its whole sequence, capped or else 0 outside a band."""
        gaps, settings = tokens.old_logprobs - tokens.sampler_logprobs, self.mismatch
        raw = bounded(gaps if settings.level == "token" else tokens.sequence_sum(gaps)).exp()
        low, high = settings.band
        weights = raw * ((low <= raw) & (raw <= high)) if settings.correction == "band" else raw.clamp(max=settings.cap)
        tokens.count("mismatch/weight_mean", weights)
        tokens.count("mismatch/bounded_fraction", weights != raw)
        return weights

    def _token_losses(self, tokens: LossInputs) -> Tensor:
        try:
            losses = self.loss(tokens, self.clip)
        except Exception as error:
            if isinstance(error, RunError) or is_out_of_memory(error):
                raise
            raise ComponentError(f"The loss '{self.loss.name}' {describe(error)}") from error
        # A mean would broadcast against the weights, and make the gradient depend on the micro-batch.
        if not isinstance(losses, type(tokens.logprobs)) or losses.shape != tokens.logprobs.shape:
            wanted = "a tensor with one value for each token, not a sum or mean"
            raise ConfigError(f"The loss '{self.loss.name}' must return {wanted}.")
        return losses


@dataclass(frozen=True)
class CriticObjective:
    """sum(rl_weight * max((V - target)^2, (clip(V, V_old +- clip) - target)^2) / 2)."""

    clip: float | None
    module = __name__
    stateful: ClassVar[dict[str, Stateful]] = {}

    def __call__(self, values: Tensor, entropy: Tensor, update: Update) -> tuple[Tensor, Totals]:
        weights = _joined(values, (sample.rl_weights for sample in update.samples))
        old = _joined(values, (sample.old_values for sample in update.samples))
        targets = _joined(values, (sample.value_targets for sample in update.samples))
        errors, trained = (values - targets).square(), weights != 0
        held = errors if self.clip is None else (values.clamp(old - self.clip, old + self.clip) - targets).square()
        total = (weights * errors.maximum(held)).sum() / 2
        counts = {"critic/clip_fraction": (held > errors)[trained].sum().item()}
        return total, Totals(tokens=trained.sum().item(), loss=total.item(), counts=counts)


def _joined(like: Tensor, arrays: Iterable[Any]) -> Tensor:
    return like.new_tensor(np.concatenate(list(arrays)))
