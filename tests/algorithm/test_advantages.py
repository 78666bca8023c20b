"""Advantage estimators, against examples worked by hand."""

import numpy as np
import pytest

import rlkit
from tests.support import build

K1_IN_THE_REWARD = ["algorithm.kl.coef=0.5", "algorithm.kl.estimator=k1", "algorithm.kl.apply_to=reward"]
GROUP_RELATIVE = ["grpo", "{grpo:{scale:batch}}", "{grpo:{scale:none}}", "rloo", "max_rl", "gdpo"]


def of(slot, *rewards):
    groups = [[build.trace(reward, response=[7]) for reward in own] for own in rewards]
    return build.advantages(groups, f"algorithm.advantage={slot}")


def whitened(values):
    return pytest.approx((np.array(values) - np.mean(values)) / np.std(values, ddof=1), abs=1e-5)


def test_grpo_standardises_with_bessels_correction():
    # mean 1/4, standard deviation sqrt((9 + 1 + 1 + 1) / 16 / 3) = 1/2
    assert of("grpo", [1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@pytest.mark.parametrize(("scale", "size"), [("group", 0.707107), ("batch", 0.387298), ("none", 0.5)])
def test_grpo_centres_in_the_group_and_scales_as_told(scale, size):
    # The deviation of 0, 1, 2, 3 is sqrt(5 / 3).
    assert of(f"{{grpo:{{scale:{scale}}}}}", [0, 1], [2, 3]) == pytest.approx([-size, size] * 2, abs=1e-5)


@pytest.mark.parametrize("slot", ["{grpo:{epsilon:0}}", *GROUP_RELATIVE, "reinforce_pp"])
@pytest.mark.parametrize("rewards", [[np.float32(0.7)] * 7, [0.1 + 0.2, 0.3], [0.7, float(np.float32(0.7))], [3.0]])
def test_rounding_residue_is_no_advantage(slot, rewards):
    assert of(slot, rewards) == [0.0] * len(rewards)


@pytest.mark.parametrize("slot", GROUP_RELATIVE)
def test_a_flat_group_gets_exact_zeros_beside_one_that_is_not(slot):
    assert of(slot, [0.1, 0.7, 0.3], [0.7] * 3, [0.9, 0.2, 0.2])[3:6] == [0.0] * 3


def test_small_real_differences_are_an_advantage():
    assert of("{grpo:{epsilon:0}}", [0, 1e-8]) == pytest.approx([-(0.5**0.5), 0.5**0.5])


def test_rloo_subtracts_the_mean_of_the_others():
    assert of("rloo", [3, 1, 0]) == pytest.approx([2.5, -0.5, -2])


def test_max_rl_divides_by_the_mean():
    assert of("max_rl", [1, 0, 0, 0], [0, 0]) == pytest.approx([3, -1, -1, -1, 0, 0])
    with pytest.raises(rlkit.RunError, match=r"'max_rl' needs rewards of 0 or more.*-0\.5"):
        of("max_rl", [1, -0.5])


def test_gdpo_standardises_each_reward_and_what_shapers_add():
    group = [build.trace(response=[7]) for _ in range(3)]
    for trace, large, small, shaped in zip(group, (100, 0, -100), (0.1, None, 0.3), (0, 0.01, -0.01), strict=True):
        trace.scores = {"large": large, "small": small}
        trace.weigh({"large": 1.0, "small": 2.0})
        trace.reward += shaped
    expected = np.array([1, 0, -1]) + 2 * np.array([-(0.5**0.5), 0, 0.5**0.5]) + np.array([0, 1, -1])
    assert build.advantages([group], "algorithm=gdpo") == whitened(expected)


def test_gdpo_makes_no_advantage_of_z_scores_that_cancel():
    group = [build.trace(response=[7]) for _ in range(3)]
    for trace, score in zip(group, (0.1, 0.7, 0.3), strict=True):
        trace.scores = {"for": score, "against": -0.003 * score}
        trace.weigh({"for": 1.0, "against": 1.0})
    assert build.advantages([group], "algorithm=gdpo") == [0.0] * 3


def drifted(reward, log_ratios, **measures):
    """Under K1_IN_THE_REWARD, each token is charged half its log-ratio."""
    trace = build.trace(reward, response=[7] * len(log_ratios))
    return build.measured(trace, reference_logprobs=-np.array(log_ratios), **measures)


@pytest.mark.parametrize(
    ("parameters", "returns"),
    [
        ("{}", [0.7, 0.8, -0.5, 3, 5]),
        ("{baseline:true}", [0.2, 0.3, -1, -1, 1]),
        ("{gamma:0.5}", [0.3, 0.8, -0.5, 3, 5]),
    ],
)
def test_reinforce_pp_whitens_returns_over_the_batchs_tokens(parameters, returns):
    groups = [[drifted(1, [0.2, 0.4]), drifted(0, [1])], [drifted(3, [0]), drifted(5, [0])]]
    slot = f"algorithm.advantage={{reinforce_pp:{parameters}}}"
    assert build.advantages(groups, slot, *K1_IN_THE_REWARD) == whitened(returns)


@pytest.mark.parametrize(
    ("parameters", "advantages"),
    [
        ("{}", [0.2, 0.6, 0.6]),  # the returns, 0.7, 0.8 and 1, less the values
        ("{lam:0}", [-0.4, 0, 0.6]),  # the deltas
        ("{gamma:0.5,lam:0.5}", [-0.5125, -0.05, 0.6]),  # from deltas of -0.5, -0.2 and 0.6
    ],
)
def test_gae_and_its_targets_before_whitening(parameters, advantages):
    values = np.array([0.5, 0.2, 0.4])
    group = [drifted(1, [0.2, 0.4, 0], values=values)]
    ((credit,),) = build.credits([group], f"algorithm.advantage={{gae:{parameters}}}", *K1_IN_THE_REWARD).values()
    assert credit.advantages[2:] == whitened(advantages)
    assert credit.value_targets[2:] == pytest.approx(advantages + values)


def test_gae_steps_over_tokens_that_were_not_sampled():
    trace = build.trace(1, response=[7] * 5)
    trace.branches[0].mask[3:5] = False
    build.measured(trace, values=[0.5, 0.2, 0.4])
    ((credit,),) = build.credits([[trace]], "algorithm.advantage={gae:{gamma:0.5}}").values()
    assert credit.value_targets.tolist() == pytest.approx([0, 0, 0.25, 0, 0, 0.5, 1])


def test_a_group_estimator_sees_the_kl_in_each_traces_reward_and_the_log_does_not():
    group, context = [drifted(1, [0.2, 0.4]), drifted(0, [1])], build.context()
    found = build.advantages([group], "algorithm=rloo", *K1_IN_THE_REWARD, logged=context)
    assert found == pytest.approx([1.2, 1.2, -1.2])
    assert [trace.reward for trace in group] == [1, 0]
    assert context.metrics["kl/mean"] == pytest.approx(1.6 / 3)


def test_a_kl_that_is_only_rounding_is_not_whitened_into_an_advantage():
    group = [drifted(0, [2e-6, -1e-6]), drifted(0, [5e-6])]
    assert build.advantages([group], "algorithm=reinforce_pp") == [0.0] * 3
