"""Aggregators: from the trained-token counts of an update's traces to the weight of one token of each."""

import numpy as np
from numpy.typing import NDArray

from rlkit.config import registry
from rlkit.core.context import Context
from rlkit.core.trace import Floats


@registry.aggregator("token_mean")
def token_mean(counts: NDArray[np.int64]) -> Floats:
    """1 / tokens: the token-level loss (DAPO, arXiv 2503.14476)."""
    return np.full(len(counts), 1 / counts.sum())


@registry.aggregator("sequence_mean")
def sequence_mean(counts: NDArray[np.int64]) -> Floats:
    """1 / (traces * the trace's tokens): every trace weighs the same (DeepSeekMath, arXiv 2402.03300)."""
    return 1 / (len(counts) * counts)


@registry.aggregator("constant")
def constant(counts: NDArray[np.int64], context: Context) -> Floats:
    """1 / (traces * rollout.max_response_tokens), which no length can bias (Dr. GRPO, arXiv 2503.20783)."""
    return np.full(len(counts), 1 / (len(counts) * context.limits.max_response_tokens))


@registry.aggregator("sequence_sum")
def sequence_sum(counts: NDArray[np.int64]) -> Floats:
    """1 / traces: the tokens of a trace are summed."""
    return np.full(len(counts), 1 / len(counts))
