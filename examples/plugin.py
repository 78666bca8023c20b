"""A reward and an advantage estimator of your own.

python -m rlkit plugins=[examples/plugin.py] task.rewards=brief algorithm.advantage=above_median
"""

import statistics

import rlkit


@rlkit.reward("brief")
def brief(trace: rlkit.Trace, *, limit: int = 80) -> float | None:
    return float(trace.task.answer in trace.response and len(trace.response) <= limit)


@rlkit.advantage("above_median", scope="group", loss="rl")
def above_median(group: list[rlkit.Trace], *, scale: float = 1.0) -> list[float]:
    middle = statistics.median(trace.reward for trace in group)
    return [scale * (trace.reward - middle) for trace in group]
