from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import rlkit
from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.cluster.embedded import EmbeddedCluster
from tests.support import build, naive
from tests.support.build import wait
from tests.support.models import tiny

SCORER = LogprobScorer(None, True)


def group(prompt, *scores):
    return [build.trace(score, prompt=[prompt], logprobs=[-1.0 - i, -0.5]) for i, score in enumerate(scores)]


def replaying(*overrides):
    return build.algorithm("algorithm=rloo", "algorithm.replay.capacity=4", *overrides)


def step(algorithm, number, groups, weight=1.0, seed=0, wanted=2):
    """The step's batch, its credit, and what it logged."""
    context = rlkit.Context(number, replace(build.LIMITS, prompts_per_step=wanted), np.random.default_rng(seed))
    batch = wait(algorithm.top_up(lambda *_: {"s": weight}, {}, groups, context))
    return batch, wait(algorithm.credit(batch, context, SCORER)), context.metrics


def prompts(batch):
    return [int(each[0].branches[0].tokens[0]) for each in batch]


def test_a_stored_group_stands_in_for_a_flat_one_with_its_own_prompt_scores_and_log_probs():
    algorithm = replaying()
    assert prompts(step(algorithm, 1, [group(1, 1, 0), group(2, 1, 1)])[0]) == [1, 2]
    batch, _, logged = step(algorithm, 3, [group(3, 0, 0), group(4, 0, 1)])
    assert prompts(batch) == [1, 4]
    assert [(t.scores, t.sampled().tolist(), t.age) for t in batch[0]] == [
        ({"s": 1}, [-1, -0.5], 2),
        ({"s": 0}, [-2, -0.5], 2),
    ]
    assert logged == {"replay/fraction": 0.5, "replay/age_mean": 2, "replay/stored_groups": 1}


def test_it_fills_the_places_that_filters_left_empty_and_no_group_comes_twice():
    algorithm = replaying()
    step(algorithm, 1, [group(1, 1, 0), group(2, 1, 0)])
    assert sorted(prompts(step(algorithm, 2, [], wanted=3)[0])) == [1, 2]


@pytest.mark.parametrize(("recompute", "expected"), [(True, [3, -3]), (False, [1, -1])])
def test_recomputing_weighs_the_stored_scores_by_todays_schedule(recompute, expected):
    algorithm = replaying(f"algorithm.replay.recompute={recompute}")
    step(algorithm, 1, [group(1, 1, 0)])
    credits = step(algorithm, 2, [], weight=3.0)[1]
    assert [credit.advantages[-1] for (credit,) in credits.values()] == expected


def test_a_group_that_todays_weights_make_flat_is_dropped():
    algorithm = replaying()
    step(algorithm, 1, [group(1, 1, 0)])
    batch, _, logged = step(algorithm, 2, [], weight=0.0)
    assert (batch, logged) == ([], {"replay/fraction": 0, "replay/stored_groups": 0})


def test_the_kl_of_a_replayed_trace_is_the_present_policys(llama):
    algorithm = replaying()
    step(algorithm, 1, [group(1, 1, 0)])
    ((trace, _),), _, _ = step(algorithm, 2, [])
    wait(LogprobScorer(EmbeddedCluster(build.spec(llama), "cpu"), True).fill([trace], ["logprobs"]))
    (expected,) = naive.logprobs(tiny.load(llama), [naive.Row([1], [7, 8])])
    assert trace.sampled("logprobs") == pytest.approx(expected.tolist(), abs=1e-5)


def test_shapers_apply_once_to_a_replayed_group():
    algorithm = replaying("algorithm.shapers={soft_overlong:{cache:300,factor:150}}")  # 1 off for 2 tokens
    wait(algorithm.shape_and_filter(first := group(1, 1, 0), build.context()))
    step(algorithm, 1, [first])
    for number in (2, 3):
        assert [trace.reward for trace in step(algorithm, number, [])[0][0]] == pytest.approx([0, -1])


def test_the_store_is_bounded_in_size_and_age_and_a_replay_renews_nothing():
    algorithm = replaying("algorithm.replay.capacity=2", "algorithm.replay.max_age=2")
    step(algorithm, 1, [group(1, 1, 0), group(2, 1, 0)])
    step(algorithm, 2, [group(3, 1, 0)], wanted=1)
    assert [sorted(prompts(step(algorithm, number, [], wanted=4)[0])) for number in (3, 4, 5)] == [[2, 3], [3], []]


def test_groups_are_drawn_by_the_sum_of_their_advantages_times_their_deviation():
    algorithm = replaying()
    step(algorithm, 1, [group(1, 1, 0), group(2, 2, 0)])  # 2 x 0.71 and 4 x 1.41
    drawn = Counter(prompts(step(algorithm, 2, [], seed=seed, wanted=1)[0])[0] for seed in range(500))
    assert drawn[2] / 500 == pytest.approx(0.8, abs=0.05)


def test_a_replayed_sample_is_off_policy_even_in_the_first_update():
    algorithm, trainer = replaying(), build.settings("trainer.minibatches=1").trainer
    step(algorithm, 1, [group(1, 1, 0)])
    batch, credits, _ = step(algorithm, 2, [group(2, 1, 0)])
    (update,) = wait(UpdatePlanner(trainer, algorithm, SCORER, 0).plan(batch, credits, build.context(2)))
    old = [None if sample.old_logprobs is None else sample.old_logprobs.tolist() for sample in update.samples]
    assert old == [None, None, [-1, -0.5], [-2, -0.5]]
