"""What a back end needs in order to load a policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlkit.core.protocols import Objective

Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class SamplerSpec:
    folder: Path
    precision: Precision  # of the arithmetic; the master weights are fp32 either way
    stop_ids: frozenset[int]
    max_length: int  # of a prompt and its response together
    max_sequences: int


@dataclass(frozen=True)
class PolicySpec(SamplerSpec):
    temperature: float
    micro_batch_tokens: int
    objective: Objective
    weight_decay: float
    max_grad_norm: float  # 0 clips nothing
    with_reference: bool
    critic: Objective | None = None
    critic_folder: Path | None = None  # if it does not start from the policy
    frozen: bool = False  # it is never updated, so it needs no fp32 weights
    key: str = "model.path"

    def for_sampler(self) -> SamplerSpec:
        """Without the objective, whose loss may come from a plugin that an engine has not imported."""
        return SamplerSpec(self.folder, self.precision, self.stop_ids, self.max_length, self.max_sequences)
