import pytest

import rlkit
from rlkit.tasks.scoring import Scorer
from tests.support import build


@rlkit.reward("given")
def given(trace, *, value=None):
    return value


@rlkit.reward("length_in_tokens")
async def length_in_tokens(trace):
    return trace.length


def scored(*overrides, step=1):
    trace = build.trace()
    build.wait(Scorer.build(build.settings(*overrides).task, build.LIMITS).score(trace, build.context(step)))
    return trace


def test_rewards_combine_by_weight_and_the_first_says_what_is_correct():
    trace = scored("task.rewards={given:{value:1,weight:3},length_in_tokens:{weight:-0.5}}")
    assert (trace.scores, trace.reward, trace.correctness) == ({"given": 1, "length_in_tokens": 2}, 2, 1)
    assert scored("task.rewards=[given,length_in_tokens]", "task.correct=length_in_tokens").correctness == 2


def test_a_weight_may_be_a_schedule():
    slot = "task.rewards={length_in_tokens:{weight:{stages:[[0,1],[0.3,0.25]]}}}"
    assert [scored(slot, step=step).reward for step in (3, 4)] == [2, 0.5]


def test_none_does_not_apply():
    assert not scored("task.rewards=given").scored
    assert scored("task.rewards=[given,length_in_tokens]").reward == 2


@pytest.mark.parametrize("value", ["nan", "inf", "good", "[1]"])
def test_a_score_that_is_no_number_names_the_reward(value):
    with pytest.raises(rlkit.ConfigError, match="'given' must return a finite number or None"):
        scored(f"task.rewards={{given:{{value:{value}}}}}")
