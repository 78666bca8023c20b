import numpy as np
import pytest

from rlkit.algorithm import filters
from tests.support import build


def sampled_with(*probabilities):
    return build.trace(response=[7] * len(probabilities), logprobs=np.log(probabilities))


def test_dynamic_sampling_reads_correctness_and_not_the_shaped_reward():
    assert not filters.dynamic_sampling([build.trace(-1, correct=0), build.trace(-0.2, correct=0)])
    assert not filters.dynamic_sampling([build.trace(1, correct=1), build.trace(0.5, correct=1)])
    assert filters.dynamic_sampling([build.trace(0, correct=1), build.trace(0, correct=0)])


def test_zero_advantage_reads_the_shaped_reward():
    assert filters.zero_advantage([build.trace(-1, correct=0), build.trace(-0.2, correct=0)])
    assert not filters.zero_advantage([build.trace(0, correct=1), build.trace(0, correct=0)])


def test_repetition_needs_an_unbroken_run():
    runs = [[1, 1, 0.9, 1, 1], [0.5, 1, 0.995, 1], [1, 1, 1, 0.5], [1, 1]]
    assert filters.repetition([sampled_with(*run) for run in runs], build.context(), tokens=3) == [
        True,
        False,
        False,
        True,
    ]


def test_gibberish_is_far_less_likely_than_uniform():
    # With 100 tokens in the vocabulary, the floor is 0.01 / e^2 = 0.00135.
    group = [sampled_with(0.002, 0.002), sampled_with(0.001, 0.5), sampled_with(0.001, *[0.5] * 19)]
    assert filters.gibberish(group, build.context()) == [True, False, True]


@pytest.mark.parametrize(("enforce", "left"), [(True, 3), (False, 4)])
def test_a_filter_enforces_or_only_counts(enforce, left):
    group, context = [build.trace() for _ in range(4)], build.context()
    group[1].stop = "error"
    algorithm = build.algorithm(f"algorithm.filters={{failed_episodes:{{enforce:{enforce}}}}}")
    assert build.wait(algorithm.shape_and_filter(group, context)) is None
    assert len(group) == left and context.metrics == {"filter/failed_episodes/flagged_fraction": 0.25}


@pytest.mark.parametrize(("enforce", "reason"), [(True, "dynamic_sampling"), (False, None)])
def test_a_dropped_group_is_put_down_to_its_filter(enforce, reason):
    algorithm = build.algorithm(f"algorithm.filters.dynamic_sampling.enforce={enforce}")
    assert build.wait(algorithm.shape_and_filter([build.trace(), build.trace()], build.context())) == reason
