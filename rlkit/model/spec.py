"""What a back end needs in order to load a policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlkit.core.protocols import Objective

Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True)
class PolicySpec:
    folder: Path
    precision: Precision  # of the arithmetic; the master weights are fp32 either way
    stop_ids: frozenset[int]
    max_length: int  # of a prompt and its response together
    temperature: float
    max_sequences: int
    micro_batch_tokens: int
    objective: Objective
    weight_decay: float
    max_grad_norm: float  # 0 clips nothing
    with_reference: bool
