"""The schedule of asynchronous training, on a sampler that notes which weights it really had."""

import asyncio
import random
from dataclasses import replace

import pytest

from rlkit.core.state import Snapshot
from rlkit.rollout.async_rollouts import AsyncRollouts
from rlkit.rollout.stream import DataOrder, GroupStream
from tests.support import build

STEPS = 12
LIMITS = replace(build.LIMITS, steps=STEPS, prompts_per_step=3)


class Simulation:
    """The filter drops every third prompt."""

    def __init__(self, staleness, pauses, seed):
        self.delays, self.synced, self.played, self.batches = random.Random(seed), 0, [], {}
        self.order = DataOrder([range(1000)], 0)
        stream = GroupStream(self.order, self.play, self.shape_and_filter, 9, 0, surplus=not staleness)
        self.ahead = AsyncRollouts(stream, self.as_it_is, staleness, pauses, {})
        self.parts = {"order": self.order, "ahead": self.ahead}

    async def play(self, prompts, rng, context):
        first = self.synced
        await self.delay()
        self.played += prompts
        context.log("launched_for", context.step)
        info = {"first": first, "last": self.synced}
        return [[replace(build.trace(reward), info={"prompt": each, **info}) for reward in (0, 1)] for each in prompts]

    async def shape_and_filter(self, group, context):
        return None if group[0].info["prompt"] % 3 else "picky"

    async def as_it_is(self, groups, context):
        return groups

    async def delay(self):
        for _ in range(int(self.delays.expovariate(1 / 20))):
            await asyncio.sleep(0)

    async def run(self, steps):
        for step in steps:
            self.batches[step] = (await self.ahead.collect(context := build.context(step, LIMITS))).kept
            assert context.metrics["launched_for"] == step
            await self.delay()
            await self.ahead.drain()
            self.synced = step
        state = Snapshot.of(self.parts)
        await self.ahead.aclose()
        return state

    def trained(self):
        return {step: [group[0].info["prompt"] for group in batch] for step, batch in self.batches.items()}


def whole(staleness, pauses, seed):
    build.wait((simulation := Simulation(staleness, pauses, seed)).run(range(1, STEPS + 1)))
    return simulation


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("staleness", [1, 2, 4])
def test_under_random_delays_no_trace_is_older_than_the_bound_and_none_is_thrown_away(staleness, pauses):
    ages, paused = set(), False
    for seed in range(20):
        simulation = whole(staleness, pauses, seed)
        for step, batch in simulation.batches.items():
            assert len(batch) == 3
            for trace, _ in batch:
                ages.add(age := step - 1 - trace.info["first"])
                assert age <= trace.staleness <= staleness
                paused |= trace.info["first"] != trace.info["last"]
        trained = [prompt for batch in simulation.trained().values() for prompt in batch]
        assert sorted(trained) == sorted(prompt for prompt in simulation.played if prompt % 3)
    assert max(ages) == staleness and paused == pauses


@pytest.mark.parametrize("staleness", [1, 3])
def test_without_pauses_the_delays_change_nothing(staleness):
    assert whole(staleness, False, 0).trained() == whole(staleness, False, 1).trained()


@pytest.mark.parametrize("pauses", [False, True])
def test_a_resumed_schedule_loses_no_prompt(pauses):
    replayed = 0
    for seed in range(10):
        first, second = Simulation(2, pauses, seed), Simulation(2, pauses, seed)
        state = build.wait(first.run(range(1, 6)))
        state.load_into(second.parts)
        second.synced, replayed = 5, replayed + len(second.order.returned)
        build.wait(second.run(range(6, STEPS + 1)))
        trained = first.trained() | second.trained()
        taken = DataOrder([range(1000)], 0).take(int(second.order.positions[0]))
        assert sorted(prompt for batch in trained.values() for prompt in batch) == sorted(p for p in taken if p % 3)
        assert pauses or trained == whole(2, False, seed).trained()
    assert bool(replayed) == pauses


def test_a_failure_ahead_waits_for_its_own_step():
    simulation, steps = Simulation(1, False, 0), []

    async def shape_and_filter(group, context):
        if context.step == 3:
            raise ValueError("broken")

    simulation.ahead.stream = replace(simulation.ahead.stream, shape_and_filter=shape_and_filter)
    with pytest.raises(ValueError, match="broken"):
        build.wait(simulation.run(steps.append(step) or step for step in range(1, 6)))
    assert steps == [1, 2, 3] and simulation.synced == 2
