"""A token-level advantage: GRPO's baseline, with the blame for a bad answer put on the tokens that a teacher doubts.

python -m rlkit 'plugins=[examples/teacher_gate.py]' algorithm.advantage=teacher_gate +models.teacher.path=PATH
"""

import asyncio
import statistics

import numpy as np

import rlkit


@rlkit.advantage("teacher_gate", scope="group", model="teacher")
async def teacher_gate(group: list[rlkit.Trace], *, teacher: str = "teacher") -> list[list[rlkit.Credit]]:
    mean = statistics.mean(trace.reward for trace in group)
    opinions = await asyncio.gather(*(trace.models[teacher].logprobs(trace) for trace in group))

    def credit(advantage: float, branch: rlkit.Branch, logprobs: np.ndarray) -> rlkit.Credit:
        blame = 1 - np.exp(logprobs) if advantage < 0 else np.ones(len(logprobs))
        return rlkit.Credit(advantages=advantage * blame, mask=branch.mask)

    return [
        [credit(trace.reward - mean, *pair) for pair in zip(trace.branches, own, strict=True)]
        for trace, own in zip(group, opinions, strict=True)
    ]
