"""Weighters, against examples worked by hand."""

import numpy as np
import pytest

import rlkit
from rlkit.algorithm.weighters import token_weights
from tests.support import build

PLAIN = ["algorithm=rloo", "trainer.minibatches=1"]  # rewards of 1 and 0 give advantages of 1 and -1


@rlkit.weighter("by_token_id", source=True)
def by_token_id(trace, *, offset: int = 0):
    return [branch.tokens + offset for branch in trace.branches]


def uncertain(reward, entropy):
    return build.measured(build.trace(reward, response=[7] * len(entropy)), entropy=entropy)


def weights(raw, sigma=0, quantile=1):
    return token_weights(np.array(raw, float), np.ones(len(raw)), sigma=sigma, quantile=quantile, negative_scale=1)


def test_overlong_filtering_takes_a_trace_out_of_the_loss_and_its_counts_but_not_the_baseline():
    group = [build.trace(1), build.trace(0, response=[7] * 9)]
    group[1].stop = "length"
    (update,) = build.updates(None, [group], *PLAIN, "algorithm.weighters=overlong_filter")
    (sample,) = update.samples
    assert (sample.advantages.tolist(), sample.rl_weights.tolist()) == ([1, 1], [0.5, 0.5])


def test_top_entropy_takes_its_quantile_over_the_batch_and_leaves_the_denominator():
    group = [uncertain(1, [9, 1, 8, 7]), uncertain(0, [2, 3, 4, 5, 10, 6])]
    overrides, context = [*PLAIN, "algorithm.weighters.top_entropy.fraction=0.3"], build.context()
    assert build.advantages([group], *overrides, logged=context) == [1, 0, 1, 0, 0, 0, 0, 0, -1, 0]
    assert context.metrics["weighter/top_entropy/masked_fraction"] == 0.7
    (update,) = build.updates(None, [group], *overrides)
    assert np.concatenate([sample.rl_weights for sample in update.samples]) == pytest.approx([0.1] * 10)


def test_top_entropy_leaves_out_what_an_earlier_weighter_masked():
    group = [uncertain(1, [1, 2]), uncertain(0, [8, 9])]
    group[1].stop = "length"
    slot = "algorithm.weighters={overlong_filter:{},top_entropy:{fraction:0.5}}"
    assert build.advantages([group], *PLAIN, slot) == [0, 1, 0, 0]


def test_a_sources_weights_have_a_mean_of_1_over_each_traces_trained_tokens():
    group = [build.trace(1, prompt=[90] * 5, response=[1, 3]), build.trace(0, response=[2, 2, 8])]
    found = build.advantages([group], *PLAIN, "algorithm.weighters.by_token_id.quantile=1")
    assert found == pytest.approx([0.5, 1.5, -0.5, -0.5, -2])


def test_the_negative_scale_comes_last_and_the_applied_weights_are_logged():
    group, context = [uncertain(1, [1, 3]), uncertain(0, [1, 3])], build.context()
    slot = "algorithm.weighters={entropy:{quantile:1,negative_scale:0.5}}"
    assert build.advantages([group], *PLAIN, slot, logged=context) == pytest.approx([0.5, 1.5, -0.25, -0.75])
    assert (context.metrics["weighter/entropy/mean"], context.metrics["weighter/entropy/max"]) == (0.75, 1.5)


def test_the_cap_is_the_traces_quantile():
    assert weights([1, 2, 3, 4, 100], quantile=0.75) == pytest.approx(np.array([1, 2, 3, 4, 4]) / 2.8)


def test_smoothing_reaches_three_sigma_and_repeats_the_edges():
    bell = np.array([0.011109, 0.135335, 0.606531, 1, 0.606531, 0.135335, 0.011109])  # exp(-k^2 / 2)
    assert weights(np.arange(9) == 4, sigma=1) == pytest.approx(9 * np.pad(bell, 1) / bell.sum(), abs=1e-5)
    assert weights([1, 0], sigma=1) == pytest.approx(2 * np.array([1.752975, 0.752975]) / bell.sum(), abs=1e-5)


def test_a_source_of_zeros_changes_nothing_and_a_negative_one_is_refused():
    assert weights([0, 0]).tolist() == [1, 1]
    with pytest.raises(rlkit.ConfigError, match="'by_token_id' is a source"):
        build.advantages([[build.trace(1), build.trace(0)]], "algorithm.weighters.by_token_id.offset=-50")
