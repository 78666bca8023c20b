from dataclasses import replace

from rlkit.core.trace import Rollout
from rlkit.rollout.stream import DataOrder, GroupStream
from tests.support import build

CONTEXT = build.context(limits=replace(build.LIMITS, prompts_per_step=4))


def collect(verdicts, max_refills=3, scores=(0.0, 1.0)):
    """`verdicts` says of each group in turn whether the filter keeps it. Returns the rollout and its rounds' sizes."""
    rounds, remaining = [], iter(verdicts)

    async def play(prompts, rng, context):
        rounds.append(len(prompts))
        return [[build.trace(score) for score in scores] for _ in prompts]

    async def shape_and_filter(group, context):
        return None if next(remaining) == "y" else "picky"

    stream = GroupStream(DataOrder([range(100)], 0), play, shape_and_filter, max_refills, 0)
    build.wait(stream.fill(rollout := Rollout(), CONTEXT))
    return rollout, rounds


def test_a_full_batch_needs_no_refill():
    assert collect("yyyy")[1] == [4]


def test_a_refill_is_sized_by_the_keep_rate_and_the_batch_is_never_overfilled():
    rollout, rounds = collect("yyny" + "yy")
    assert rounds == [4, 2]
    assert rollout.kept == [rollout.sampled[index] for index in (0, 1, 3, 4)]


def test_refills_are_bounded_and_what_was_kept_is_returned():
    rollout, rounds = collect("nnnn" + "nynn" + "nnnn", max_refills=2)
    assert (rounds, len(rollout.kept), rollout.dropped) == ([4, 4, 4], 1, {"picky": 11})


def test_a_trace_that_no_reward_scored_is_left_out_of_its_group():
    rollout, _ = collect("yyyy", scores=(1.0, None, 0.0))
    assert [[trace.reward for trace in group] for group in rollout.kept] == [[1.0, 0.0]] * 4
    assert collect("", max_refills=0, scores=(None, None))[0].dropped == {"having no score": 4}


def test_each_epoch_holds_every_item_once_in_an_order_of_its_own():
    order = DataOrder([range(10)], seed=0)
    taken = order.take(7) + order.take(13)
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10))
    assert taken[:10] != taken[10:]
    assert DataOrder([range(10)], seed=0).take(20) == taken != DataOrder([range(10)], seed=1).take(20)
