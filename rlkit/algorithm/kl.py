"""The KL to the reference model: its estimates, and its coefficient."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rlkit.algorithm.losses import bounded
from rlkit.config.settings import KlSettings
from rlkit.core.trace import Floats, Trace, log_ratios

if TYPE_CHECKING:
    from torch import Tensor

MAX_ERROR = 0.2  # the KL's relative error from its target is clipped to this


def divergence(estimator: str, logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """For d = log p - log p_ref: k1 = d, k2 = d^2 / 2, k3 = exp(-d) + d - 1."""
    d = bounded(logprobs - reference_logprobs)
    if estimator == "k1":
        return d
    return d.square() / 2 if estimator == "k2" else (-d).expm1() + d


class KlControl:
    def __init__(self, settings: KlSettings) -> None:
        self.settings = settings
        self._factor = 1.0  # by which the coefficient has adapted

    def coef(self, progress: float) -> float:
        return self.settings.coef.at(progress) * (self._factor if self.settings.target else 1)

    def of(self, trace: Trace) -> Floats:
        """The KL of each sampled token. The trace must have been scored by the policy and the reference."""
        import torch

        d = torch.tensor(log_ratios(trace.sampled("logprobs"), trace.sampled("reference_logprobs")))
        return divergence(self.settings.estimator, d, torch.zeros_like(d)).numpy()

    def mean(self, traces: list[Trace]) -> float:
        return float(np.concatenate([self.of(trace) for trace in traces]).mean())

    def adapt(self, kl: float, traces: int) -> None:
        """A proportional controller."""
        assert self.settings.target
        error = float(np.clip(kl / self.settings.target - 1, -MAX_ERROR, MAX_ERROR))
        self._factor *= 1 + error * traces / self.settings.horizon

    def state_dict(self) -> dict[str, float]:
        return {"factor": self._factor, "of": self.settings.coef.at(0)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._factor = state["factor"] if state["of"] == self.settings.coef.at(0) else 1.0
