"""The learner that every back end runs: it sums weight x loss over micro-batches, and takes one step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlkit.core.protocols import ModelName, Objective, Outcome, Sample, Totals, Update
from rlkit.core.trace import Floats
from rlkit.model.optimizer import ClippedAdamW
from rlkit.model.policy import Policy
from rlkit.model.spec import PolicySpec

_FILLER = Sample.unweighted(np.zeros(2, dtype=np.int32))


class Engine(Protocol):
    """Runs the policy and its optimizer, alone or as one of several ranks."""

    def forward(self, samples: list[Sample]) -> tuple[Tensor, Tensor]: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which is the sum over all calls on all ranks."""

    def step(self, lr: float) -> float:
        """Apply and clear the gradient, and return its norm. One that is not finite is only cleared."""

    def most(self, count: int) -> int:
        """The largest `count` that any rank gives."""


class LocalEngine:
    def __init__(self, policy: Policy, spec: PolicySpec) -> None:
        self.policy = policy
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

    def most(self, count: int) -> int:
        return count


@dataclass
class Learner:
    policy: Policy
    reference: Policy | None
    engine: Engine
    objective: Objective
    micro_batch_tokens: int

    def update(self, update: Update) -> Outcome:
        totals = Totals()
        for _, samples in self._micro_batches(update.samples):
            logprobs, entropy = self.engine.forward(samples)
            loss, part = self.objective(logprobs, entropy, samples, update.kl_coef)
            self.engine.backward(loss)
            totals += part
        return Outcome(totals, self.engine.step(update.lr))

    @torch.no_grad()
    def score(self, model: ModelName, samples: list[Sample]) -> list[Floats]:
        forward: Callable[..., tuple[Tensor, Tensor]] | None = (
            self.engine.forward if model == "policy" else self.reference
        )
        assert forward is not None, "no reference model was loaded"
        found: dict[int, Floats] = {}
        for indices, batch in self._micro_batches(samples):
            parts = forward(batch)[0].cpu().split([len(sample.targets) for sample in batch])
            found.update((index, parts[place].numpy()) for place, index in enumerate(indices))
        return [found[index] for index in range(len(samples))]

    def _micro_batches(self, samples: list[Sample]) -> Iterator[tuple[list[int], list[Sample]]]:
        """Every rank makes the same number of passes, since ZeRO communicates in each; fillers make up the count."""
        batches = self.policy.batches([sample.inputs for sample in samples], self.micro_batch_tokens)
        batches += [[]] * (self.engine.most(len(batches)) - len(batches))
        for indices in batches:
            yield indices, [samples[index] for index in indices] or [_FILLER]
