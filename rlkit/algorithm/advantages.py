"""Advantage estimators."""

from typing import Annotated

import numpy as np
from pydantic import Field

from rlkit.core import registry
from rlkit.core.context import Limits
from rlkit.core.trace import Group, is_flat


def _needs_a_group(limits: Limits, **_: object) -> None:
    if limits.steps and limits.group_size < 2:
        raise ValueError("compares the samples of one prompt, so rollout.group_size must be 2 or more.")


@registry.advantage("grpo", scope="group", check=_needs_a_group)
def grpo(group: Group, *, epsilon: Annotated[float, Field(ge=0)] = 1e-6) -> list[float]:
    """A = (R - mean) / (std + epsilon) within the group (DeepSeekMath, arXiv 2402.03300)."""
    rewards = np.array([trace.reward for trace in group], dtype=np.float64)
    if is_flat(rewards):
        return [0.0] * len(group)
    return list((rewards - rewards.mean()) / (rewards.std(ddof=1) + epsilon))
