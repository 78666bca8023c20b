"""What a step trains on must not depend on who finishes first, and nothing should wait that need not."""

import asyncio
from collections import Counter

import numpy as np
import pytest

import rlkit
from rlkit.core.state import Snapshot
from rlkit.rollout.order import DataOrder
from tests.support import build
from tests.support.streaming import Simulation, length_of, number_of, seed_of

MODES = {
    "synchronous": {},
    "fixed batches": {"fixed_batches": True},
    "fixed batches, none ahead": {"fixed_batches": True, "launches_ahead": False},
    "stale": {"staleness": 2},
    "paused": {"staleness": 2, "pauses": True},
}
in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def in_data_order(count, size=1000):
    order = DataOrder([range(size)], 0)
    return [order.draw().prompt for _ in range(count)]


@in_every_mode
@pytest.mark.parametrize("more", [{}, {"max_refills": 1}, {"skip_solved": True, "size": 7, "max_refills": 2}], ids=str)
def test_any_order_of_finishing_gives_the_batches_of_a_run_with_no_delays(mode, more):
    expected, finishing = Simulation(steps=8, **mode, **more).run().sampled(), set()
    for delays in range(4):
        simulation = Simulation(delays, steps=8, **mode, **more).run()
        assert simulation.sampled() == expected
        assert not simulation.open_sessions
        finishing.add(tuple(simulation.versions))
    assert len(finishing) == 4


@in_every_mode
@pytest.mark.parametrize("max_refills", [0, 1, 9])
def test_a_batch_is_the_first_kept_groups_in_the_datas_order_within_the_budget(mode, max_refills):
    simulation = Simulation(0, max_refills=max_refills, **mode).run()
    assert simulation.prompts() == in_data_order(len(simulation.prompts()))
    for step, groups in simulation.sampled().items():
        kept = [is_kept for _, _, is_kept in groups]
        assert (sum(kept) == 3 and kept[-1]) or (sum(kept) < 3 and len(kept) == 3 * (1 + max_refills))
        assert simulation.rollouts[step].dropped == Counter({"flat": kept.count(False)})
        assert simulation.rollouts[step].refills == (len(kept) - 1) // 3 <= max_refills
    seeds = [seed for groups in simulation.sampled().values() for _, own, _ in groups for seed in own]
    assert len(set(seeds)) == len(seeds)


def test_the_kept_replies_are_no_shorter_than_without_delays_although_the_first_to_finish_are():
    def kept_lengths(simulation):
        return [trace.length for batch in simulation.batches.values() for group in batch for trace in group]

    slow, instant = (Simulation(delays, wanted=16, steps=10).run() for delays in (0, None))
    assert kept_lengths(slow) == kept_lengths(instant)
    by_ending = [length_of(seed) for key in slow.versions for seed in slow.asked if seed % 2**20 == key]
    assert np.mean(by_ending[:16]) < 0.6 * np.mean(kept_lengths(slow))


@pytest.mark.parametrize("fixed_batches", [False, True])
def test_launching_ahead_follows_the_keep_rate_stays_within_the_budget_and_counts_its_cost(fixed_batches):
    simulation, counts = Simulation(0, wanted=16, max_refills=3, fixed_batches=fixed_batches), []
    simulation.run(counts.append(len(simulation.asked)) or step for step in range(1, 9))
    launched = np.diff([*counts, len(simulation.asked)]) / 2
    needed = np.array([len(rollout.sampled) for rollout in simulation.rollouts.values()])
    assert all(needed <= launched) and all(launched <= 64) and 1 < launched.sum() / needed.sum() < 1.5
    surplus = [metrics["time/surplus_tokens"] for metrics in simulation.metrics.values()]
    assert [tokens > 0 for tokens in surplus] == list(launched > needed)


@in_every_mode
def test_with_nothing_dropped_nothing_is_launched_ahead(mode):
    simulation = Simulation(0, **mode)
    simulation.scheduler.shape_and_filter = lambda *_: asyncio.sleep(0)
    assert len(simulation.run().asked) == 12 * 3 * 2


def test_a_dropped_group_is_replaced_and_an_episode_is_scored_while_the_slowest_still_runs():
    """The first episode does not end until its sibling has been scored and a third group has been sampled."""
    simulation, scored = Simulation(wanted=2, steps=1, launches_ahead=False), []
    generate, reward = simulation.generate, simulation.scheduler.runner.task("").scorer.rewards[0]

    async def holding_one_back(requests, sampling):
        simulation.generate = generate
        (request,) = requests
        ((first, second),) = await generate([build.request(request.prompt, request.seeds)], sampling)
        request.on_reply(1, second)
        async with asyncio.timeout(30):
            while len(simulation.asked) < 6 or int(second.logprobs[0]) not in scored:
                await asyncio.sleep(0)
        return [[first, second]]

    async def noting(traces, context, **options):
        scored.append(seed_of(traces[0]))
        return [1.0]

    async def dropping_the_second(group, context):
        return "picky" if number_of(group[0]) == in_data_order(2)[1] else None

    simulation.generate, reward.scores = holding_one_back, noting
    simulation.scheduler.shape_and_filter = dropping_the_second
    assert [is_kept for _, _, is_kept in simulation.run().sampled()[1]] == [True, False, True]


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("staleness", [1, 2, 4])
def test_under_random_delays_no_trace_is_older_than_the_bound(staleness, pauses):
    ages, paused = set(), False
    for delays in range(4):
        simulation = Simulation(delays, staleness=staleness, pauses=pauses, max_refills=1 + 8 * (delays % 2)).run()
        for step, batch in simulation.batches.items():
            assert step <= simulation.metrics[step]["told_step"] <= step + staleness * pauses
            for trace in (trace for group in batch for trace in group):
                first, last = simulation.versions[seed_of(trace)]
                ages.add(age := step - 1 - first)
                assert age <= trace.staleness <= staleness
                paused |= first != last
    assert max(ages) == staleness and paused == pauses


@in_every_mode
def test_a_schedule_that_is_resumed_in_mid_stream_loses_no_prompt_and_repeats_none(mode):
    for delays in range(3):
        first, second = (Simulation(delays, skip_solved=True, size=20, max_refills=2, **mode) for _ in range(2))
        first.run(range(1, 6)).state.load_into(second.parts)
        second.synced = 5
        whole = Simulation(skip_solved=True, size=20, max_refills=2, **mode).run()
        assert first.sampled() | second.run(range(6, 13)).sampled() == whole.sampled()


def test_after_a_change_of_settings_what_was_sampled_ahead_is_sampled_again():
    first, second = Simulation(0, staleness=2).run(range(1, 6)), Simulation(1)
    second.scheduler.changed = True
    first.state.load_into(second.parts)
    assert second.run(range(6, 13)).sampled() == {k: v for k, v in Simulation().run().sampled().items() if k > 5}


def test_a_checkpoint_with_a_finished_rollout_after_an_unfinished_one_loads():
    """In format 1 as first released, `at` is one step, and the prompts of unfinished rollouts are listed."""
    first = Simulation(staleness=2).run(range(1, 3))
    order, finished = first.state["order"], first.state["ahead"]["finished"]
    ahead = {"finished": {4: finished[4] | {"at": 2}}, "prompts": finished[3]["prompts"]}
    second = Simulation(0, staleness=2, pauses=True)
    Snapshot.of({}, order={"positions": order["positions"], "returned": []}, ahead=ahead).load_into(second.parts)
    prompts = first.prompts() + second.run(range(3, 13)).prompts()
    assert sorted(prompts) == sorted(in_data_order(len(prompts)))
    assert second.sampled()[4] == Simulation().run(range(1, 5)).sampled()[4]


@rlkit.reward("remembers")
class Remembers:
    calls = 0

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state

    async def __call__(self, trace):
        self.calls += 1
        score = float(self.calls * trace.length % 5 > 1)
        await Simulation.current.delay(5)
        return score


@pytest.mark.parametrize("fixed_batches", [False, True])
def test_components_with_state_see_the_steps_groups_in_launch_order_and_no_others(fixed_batches):
    def run(delays):
        simulation = Simulation(delays, reward="remembers", filters_in_order=True, fixed_batches=fixed_batches, steps=6)
        seen, judge = [], simulation.shape_and_filter
        simulation.scheduler.shape_and_filter = lambda group, c: seen.append(number_of(group[0])) or judge(group, c)
        assert simulation.run().prompts() == seen
        assert simulation.scheduler.runner.task("").scorer.rewards[0].component.target.calls == 2 * len(seen)
        assert len(simulation.asked) > 2 * len(seen)
        return simulation.sampled()

    assert run(None) == run(0) == run(1)


def test_a_failure_in_the_surplus_waits_until_its_prompt_is_needed():
    broken, _, _ = Simulation(wanted=8).run(range(1, 4)).sampled()[3][0]
    simulation, failures = Simulation(wanted=8), []

    async def failing(group, context):
        if number_of(group[0]) == broken:
            failures.append(context.step)
            raise ValueError("broken")
        while context.step == 2 and not failures:
            await asyncio.sleep(0)
        return await simulation.shape_and_filter(group, context)

    simulation.scheduler.shape_and_filter = failing
    with pytest.raises(ValueError, match="broken"):
        build.wait(asyncio.wait_for(simulation.train(range(1, 5)), 30))
    assert simulation.synced == 2 and failures == [2, 3]


def test_a_failure_ahead_waits_for_its_own_step():
    simulation = Simulation(0, staleness=1)

    async def failing(group, context):
        if context.step == 3:
            raise ValueError("broken")

    simulation.scheduler.shape_and_filter = failing
    with pytest.raises(ValueError, match="broken"):
        simulation.run()
    assert simulation.synced == 2


def test_a_component_that_lets_a_cancellation_escape_ends_the_run_with_a_message():
    simulation = Simulation(0)

    async def cancelled(group, context):
        raise asyncio.CancelledError

    simulation.scheduler.shape_and_filter = cancelled
    with pytest.raises(rlkit.RunError, match="another component raised CancelledError"):
        build.wait(asyncio.wait_for(simulation.train([1]), 30))


@rlkit.reward("first_of_three")
def first_of_three(trace):
    return None if trace.length % 3 else 1.0


def test_a_trace_that_no_reward_scored_is_left_out_of_its_group():
    simulation = Simulation(reward="first_of_three", steps=1, wanted=8)
    simulation.scheduler.shape_and_filter = lambda *_: asyncio.sleep(0)
    (rollout,) = simulation.run().rollouts.values()
    scored = [[trace for trace in group if trace.length % 3 == 0] for group in rollout.sampled]
    assert rollout.kept == [group for group in scored if group] and min(map(len, rollout.kept)) == 1
    assert rollout.dropped == {"having no score": scored.count([])}


def test_work_is_done_meanwhile_only_on_groups_that_are_sure_to_be_in_the_batch(monkeypatch):
    monkeypatch.setattr("rlkit.rollout.scheduler.POLL_SECONDS", 0)
    simulation, early = Simulation(0, wanted=8, steps=4), {}

    async def meanwhile(groups, context):
        early.setdefault(context.step, set()).update(group[0] for group in groups)

    simulation.scheduler.meanwhile = meanwhile
    for step, batch in simulation.run().batches.items():
        assert len(early[step]) >= 4 and early[step] <= {group[0] for group in batch}
