"""A component for each of the four central slots. rlkit finds them, and the `conf` folder, through the entry point."""

from collections import Counter

import numpy as np

import rlkit


@rlkit.shaper("unoriginal", negative=True)
def unoriginal(group: list[rlkit.Trace], *, penalty: float = 0.1) -> list[float]:
    """Take `penalty` from a response that the group has more than once."""
    counts = Counter(trace.response for trace in group)
    return [trace.reward - penalty * (counts[trace.response] > 1) for trace in group]


@rlkit.filter("spread")
def spread(group: list[rlkit.Trace], *, least: float = 0.05) -> bool:
    """Keep a group whose rewards span at least `least`."""
    return bool(np.ptp([trace.reward for trace in group]) >= least)


@rlkit.advantage("rank")
def rank(group: list[rlkit.Trace]) -> list[float]:
    """The share of the group that a trace beats, less the share that beats it."""
    rewards = np.array([trace.reward for trace in group])
    return np.sign(rewards[:, None] - rewards).mean(1).tolist()


@rlkit.aggregator("root_length")
def root_length(counts: np.ndarray) -> np.ndarray:
    """A trace weighs as the root of its length: between `sequence_mean` and `token_mean`."""
    return 1 / (np.sqrt(counts) * np.sqrt(counts).sum())
