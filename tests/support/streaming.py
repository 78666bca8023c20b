"""The real scheduler, runner and rewards, around a sampler whose replies follow from their seeds and take any time."""

import asyncio
import functools
import random
from dataclasses import replace

import numpy as np

import rlkit
from rlkit.core.batching import all_of
from rlkit.core.protocols import Completion
from rlkit.core.state import Snapshot
from rlkit.rollout.order import DataOrder, SolvedPrompts
from rlkit.rollout.scheduler import Scheduler, Scheduling
from tests.support import build, episodes
from tests.support.models import tiny

tokenizer = functools.cache(tiny.make_tokenizer)


def length_of(seed):
    """Long-tailed, from 1 to 100."""
    return min(100, 1 + int(random.Random(seed).lognormvariate(2, 1)))


def number_of(trace):
    return int(trace.task.messages[0]["content"])


@rlkit.reward("delayed")
async def delayed(trace):
    """Right unless the length is a multiple of 3."""
    await Simulation.current.delay(5)
    return float(trace.length % 3 > 0)


class Simulation:
    """Time passes in turns of the event loop. A reply takes about as many as it has tokens; with no `delays`, none."""

    current = None

    def __init__(self, delays=None, *, size=1000, wanted=3, group_size=2, steps=12, reward="delayed", **settings):
        self.delays = None if delays is None else random.Random(delays)
        self.synced, self.batches, self.rollouts, self.metrics = 0, {}, {}, {}
        self.asked, self.versions, self.aborted, self.open_sessions = [], {}, 0, set()
        self.limits = replace(build.LIMITS, steps=steps, prompts_per_step=wanted, group_size=group_size)
        skips = settings.pop("skip_solved", False)
        settings = Scheduling(self.limits, 0, **{"max_refills": 9} | settings)
        overrides = [f"task.rewards={reward}", "rollout.max_response_tokens=100"]
        runner = episodes.runner(
            self, tokenizer(), *overrides, samples=group_size, fixed_batches=settings.fixed_batches
        )
        lag = settings.budget * (settings.staleness + 1) * settings.pauses
        self.order = DataOrder([Numbers(size, runner)], 0, solved=SolvedPrompts([size], lag) if skips else None)
        self.scheduler = Scheduler(settings, self.order, runner, self.shape_and_filter, self.as_it_is)
        self.parts = {"order": self.order, "ahead": self.scheduler}

    async def generate(self, requests, sampling):
        async def reply(request, place, seed):
            first, length = self.synced, length_of(seed)
            self.asked.append(seed)
            try:
                await self.delay(length)
            except asyncio.CancelledError:
                self.aborted += 1
                request.on_abort(1)
                raise
            # The log-probs carry the seed, and the versions of the weights at the reply's start and end.
            completion = Completion(np.full(length, 50, np.int32), np.full(length, seed % 2**20, np.float32), True)
            self.versions[seed % 2**20] = first, self.synced
            request.on_reply(place, completion)
            return completion

        self.open_sessions |= {request.session for request in requests}
        replies = iter(await all_of(reply(r, *each) for r in requests for each in enumerate(r.seeds)))
        return [[next(replies) for _ in request.seeds] for request in requests]

    def end_session(self, session):
        self.open_sessions.discard(session)

    async def shape_and_filter(self, group, context):
        """Like dynamic sampling, it drops a group whose scores are all the same."""
        await self.delay(3)
        context.log("told_step", context.step)
        return None if len({trace.correctness for trace in group}) > 1 else "flat"

    async def as_it_is(self, groups, context):
        return groups

    async def delay(self, mean):
        for _ in range(int(3 * mean * self.delays.lognormvariate(0, 1)) if self.delays else 0):
            await asyncio.sleep(0)

    async def train(self, steps):
        Simulation.current = self
        try:
            for step in steps:
                self.rollouts[step] = await self.scheduler.collect(context := build.context(step, self.limits))
                self.batches[step], self.metrics[step] = self.rollouts[step].kept, context.metrics
                await self.delay(20)
                await self.scheduler.drain()
                self.synced = step
            return Snapshot.of(self.parts)
        finally:
            await self.scheduler.aclose()

    def run(self, steps=None):
        self.state = build.wait(self.train(steps or range(1, self.limits.steps + 1)))
        return self

    def sampled(self):
        """By step, each group's prompt and seeds, and whether it was kept."""
        return {
            step: [
                (number_of(group[0]), [*map(seed_of, group)], any(group[0] in kept for kept in rollout.kept))
                for group in rollout.sampled
            ]
            for step, rollout in self.rollouts.items()
        }

    def prompts(self):
        return [number for groups in self.sampled().values() for number, _, _ in groups]


def seed_of(trace):
    return int(trace.sampled()[0])


class Numbers:
    """Prompt i is the number i."""

    def __init__(self, size, runner):
        self.size, self.renderer = size, runner.task("").config.renderer

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.renderer.prompt(rlkit.Task([{"role": "user", "content": str(index)}], "1"))
