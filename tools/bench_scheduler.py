"""The scheduler's own time for a step of 16 samples a prompt, with half of the groups dropped.

Groups end one at a time, in a random order. "Alone" has a stand-in for the runner. "With episodes" has the real runner,
chats and a built-in reward, around a sampler that answers at once.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rlkit.core.context import Context, Limits
from rlkit.core.protocols import Completion, Request, Sampling
from rlkit.core.trace import Group
from rlkit.rollout.order import DataOrder
from rlkit.rollout.runner import Play
from rlkit.rollout.scheduler import Scheduler, Scheduling
from tests.support import build, episodes, streaming

GROUP_SIZE, STEPS = 16, 3


class Shuffle:
    """Lets one waiter, chosen at random, go on in each turn of the event loop."""

    def __init__(self) -> None:
        self.waiters: list[asyncio.Future[None]] = []
        self.rng = random.Random(0)

    async def wait(self) -> None:
        if not self.waiters:
            asyncio.get_running_loop().call_soon(self._release)
        waiter = asyncio.Future[None]()
        self.waiters.insert(self.rng.randint(0, len(self.waiters)), waiter)
        await waiter

    def _release(self) -> None:
        if not (waiter := self.waiters.pop()).done():
            waiter.set_result(None)
        if self.waiters:
            asyncio.get_running_loop().call_soon(self._release)


class StandInRunner(Shuffle):
    scorer, trace = SimpleNamespace(has_state=False, follows_with_state=False), build.trace(1.0)

    async def run(self, plays: list[Play], finish: Callable[[Play, Awaitable[None]], Awaitable[None]]) -> None:
        (play,) = plays
        play.traces = [replace(self.trace) for _ in play.seeds]
        await finish(play, self.wait())

    async def score(self, play: Play) -> None:
        """The traces come scored."""


class InstantSampler(Shuffle):
    reply = Completion(np.full(8, 50, np.int32), np.zeros(8, np.float32), True)

    async def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        await self.wait()
        return [[self.reply] * len(request.seeds) for request in requests]

    def end_session(self, session: int) -> None:
        """It keeps nothing."""


async def drop_half(group: Group, context: Context) -> str | None:
    return "chance" if context.rng.random() < 0.5 else None


async def unchanged(groups: list[Group], context: Context) -> list[Group]:
    return groups


async def seconds_per_step(prompts: int, runner: Any, source: Any) -> float:
    limits = Limits(STEPS, prompts, GROUP_SIZE, 100, 100)
    scheduler = Scheduler(Scheduling(limits, 0, 9), DataOrder([source], 0), runner, drop_half, unchanged)
    began = time.perf_counter()
    for step in range(1, STEPS + 1):
        await scheduler.collect(build.context(step, limits))
    return (time.perf_counter() - began) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[128, 512])
    args = parser.parse_args()
    runner = episodes.runner(
        InstantSampler(), streaming.tokenizer(), "task.rewards=length", samples=GROUP_SIZE, fixed_batches=False
    )
    for prompts in args.prompts:
        alone = build.wait(seconds_per_step(prompts, StandInRunner(), range(10**5)))
        whole = build.wait(seconds_per_step(prompts, runner, streaming.Numbers(10**5, runner)))
        print(f"{prompts:>5} prompts: {alone:.2f} s alone, {whole:.2f} s with episodes", flush=True)


if __name__ == "__main__":
    main()
