import math
from collections import defaultdict

import pytest

import rlkit
from rlkit.core.images import ImageSpan
from rlkit.core.trace import NamedModel
from rlkit.grounding.components import image_grounding
from tests.support import build


class Measured(NamedModel):
    async def measure(self, trace, need):
        assert not trace.branches[0].images or "image_attention" in trace.branches[0].measured


def trace(ratios, reward=1.0):
    made = build.trace(reward, response=[7] * len(ratios))
    made.branches = [
        rlkit.Branch.reply([5, 6], [7] * len(ratios), [0] * len(ratios), (ImageSpan(rlkit.Image(b""), 0, 1),))
    ]
    made.models = defaultdict(Measured)
    return build.measured(made, text_attention=[0.01 * ratio for ratio in ratios], image_attention=[0.01] * len(ratios))


def test_the_reward_is_a_robust_score_within_the_group():
    group = [trace([1, 1]), trace([1, 3]), trace([4], reward=0), build.trace()]
    group[3].models = group[0].models
    expected = [0.5 * math.tanh(1 / 1.4826), 0, 0.5 * math.tanh(-2 / 1.4826), 0]  # the median is 2, and MAD is 1
    assert build.wait(image_grounding(group)) == pytest.approx(expected)
    assert build.wait(image_grounding(group, correct_only=True)) == pytest.approx([expected[0], 0, 0, 0])


@pytest.mark.parametrize("ratios", [[2], [2, 2 + 1e-7, 2, 9]])
def test_without_a_spread_the_reward_is_0(ratios):
    assert build.wait(image_grounding([trace([ratio]) for ratio in ratios])) == [0] * len(ratios)


def test_the_token_weights_are_rescaled_then_bounded_then_scaled_where_the_advantage_is_negative():
    ratios = [1 / 17, 1, 1, 2, 2]  # whose inverses have a mean of 4
    group = [trace(ratios, 1), trace(ratios, 0)]
    weighter = "algorithm.weighters={image_attention:{quantile:1,negative_scale:0.5}}"
    found = build.advantages([group], weighter, "algorithm.advantage=rloo")
    weights = [3, 0.25, 0.25, 0.2, 0.2]
    assert found == pytest.approx([*weights, *(-0.5 * weight for weight in weights)], rel=1e-4)


def test_with_no_image_every_weight_is_1():
    group = [build.trace(1), build.trace(0)]
    assert build.advantages([group], "algorithm.weighters=image_attention", "algorithm.advantage=rloo") == [
        1,
        1,
        -1,
        -1,
    ]
