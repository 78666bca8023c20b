"""Policy losses, for each token, and what they are given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from rlkit.config import registry
from rlkit.config.settings import Amount, Positive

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
    reference_logprobs: Tensor | None = None  # for a loss on pairs, of which each is one sequence
    counts: dict[str, float] = field(default_factory=dict)
    sequence_counts: dict[str, float] = field(default_factory=dict)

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

    def count_sequences(self, metric: str, values: Tensor) -> None:
        """Log the mean over the step's sequences, of values that are the same for all of a sequence's tokens."""
        self.sequence_counts[metric] = values[self.sequences.diff(prepend=self.sequences[:1] - 1) != 0].sum().item()

    def count_clipped(self, ratio: Tensor, clip: ClipRange) -> None:
        """The tokens whose gradient PPO's clip removes."""
        self.count("clip/low_fraction", (ratio < 1 - clip.low) & (self.advantages < 0))
        self.count("clip/high_fraction", (ratio > 1 + clip.high) & (self.advantages > 0))


@registry.loss("ppo", proportional=True)
def ppo(
    tokens: LossInputs,
    clip: ClipRange,
    *,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    ratio: Literal["token", "sequence"] = "token",
) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A), and with `dual_clip` = c at most -c A where A < 0."""
    r, a = tokens.ratio if ratio == "token" else tokens.sequence_ratio, tokens.advantages
    tokens.count_clipped(r, clip)
    loss = -(r * a).minimum(r.clamp(1 - clip.low, 1 + clip.high) * a)
    if dual_clip is None:
        return loss
    tokens.count("clip/dual_fraction", (r > dual_clip) & (a < 0))
    return loss.minimum(-dual_clip * a).where(a < 0, loss)


@registry.loss("gspo", proportional=True)
def gspo(tokens: LossInputs, clip: ClipRange) -> Tensor:
    """`ppo` on the geometric mean of the sequence's ratios, for which the clip range must be far narrower."""
    return ppo(tokens, clip, ratio="sequence")


@registry.loss("cispo", proportional=True)
def cispo(tokens: LossInputs, clip: ClipRange) -> Tensor:
    """-sg(clip(r, 1 - low, 1 + high)) A log p: the weight is clipped, and every token keeps a gradient."""
    r = tokens.ratio.detach()
    tokens.count("clip/low_fraction", r < 1 - clip.low)
    tokens.count("clip/high_fraction", r > 1 + clip.high)
    return -r.clamp(1 - clip.low, 1 + clip.high) * tokens.advantages * tokens.logprobs


@registry.loss("sapo", proportional=True)
def sapo(tokens: LossInputs, *, tau_positive: Positive = 1.0, tau_negative: Positive = 1.05) -> Tensor:
    """-A (4 / tau) sigmoid(tau (r - 1)), with tau by the sign of A: a soft gate in place of a clip."""
    a = tokens.advantages
    tau = a.new_full(a.shape, tau_positive).where(a > 0, tau_negative)
    return -a * 4 / tau * (tau * (tokens.ratio - 1)).sigmoid()


@registry.loss("dppo", against_sampler=True)
def dppo(tokens: LossInputs, *, delta: Positive = 0.2, penalty: Amount = 1e-3) -> Tensor:
    """-A r + penalty (log r)^2 against the sampler, less the first term where A has pushed p by more than `delta`."""
    log_ratio, a = bounded(tokens.logprobs - tokens.sampler_logprobs), tokens.advantages
    moved = tokens.logprobs.detach().exp() - tokens.sampler_logprobs.exp()
    low, high = (moved < -delta) & (a < 0), (moved > delta) & (a > 0)
    tokens.count("clip/low_fraction", low)
    tokens.count("clip/high_fraction", high)
    return -a * ~(low | high) * log_ratio.exp() + penalty * log_ratio.square()


@registry.loss("dpo", pairs=True, replaceable=True)
def dpo(tokens: LossInputs, *, beta: Positive = 0.1) -> Tensor:
    """-log sigmoid(beta (log p / p_ref of the chosen reply - that of the rejected one)) (arXiv 2305.18290)."""
    assert tokens.reference_logprobs is not None
    margin = beta * tokens.sequence_sum(tokens.advantages * (tokens.logprobs - tokens.reference_logprobs))
    tokens.count_sequences("dpo/margin", margin)
    tokens.count_sequences("dpo/accuracy", margin > 0)
    return (-margin).logaddexp(margin.new_zeros(()))
