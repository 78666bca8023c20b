"""What runs a policy and its optimizer for a learner."""

from typing import Protocol

import torch
from torch import Tensor, nn

from rlkit.core.protocols import Sample
from rlkit.model.policy import Policy
from rlkit.model.spec import PolicySpec
from rlkit.model.train.optimizer import ClippedAdamW, adam_state


class TrainEngine(Protocol):
    """Alone, or as one of several ranks that all make the same calls."""

    rank: int
    ranks: int

    def forward(self, samples: list[Sample]) -> tuple[Tensor, Tensor]: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which is the sum over all calls on all ranks."""

    def step(self, lr: float) -> float:
        """Apply and clear the gradient, and return its norm. One that is not finite is only cleared."""

    def all_reduce_max(self, count: int) -> int:
        """The largest `count` that any rank gives."""

    def read(self, parameter: nn.Parameter, key: str) -> Tensor:
        """Whole and in fp32: the parameter's master `weight`, or Adam's `exp_avg`, `exp_avg_sq` or `step` for it."""

    def write(self, parameter: nn.Parameter, key: str, value: Tensor) -> None: ...


class TorchEngine:
    rank, ranks = 0, 1

    def __init__(self, policy: Policy, spec: PolicySpec) -> None:
        self.policy = policy
        if not spec.frozen:
            self.optimizer = ClippedAdamW(policy.parameters(), spec.weight_decay, spec.max_grad_norm)

    def forward(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        return self.policy(samples)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float) -> float:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.optimizer.grad_norm

    def all_reduce_max(self, count: int) -> int:
        return count

    def read(self, parameter: nn.Parameter, key: str) -> Tensor:
        return parameter.detach() if key == "weight" else adam_state(self.optimizer, parameter)[key]

    @torch.no_grad()
    def write(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.read(parameter, key).copy_(value)
