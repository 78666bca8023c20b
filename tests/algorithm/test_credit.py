import numpy as np
import pytest
import torch

import rlkit
from tests.support import build
from tests.support.build import wait

RETURNED = {}  # what the components below return


@rlkit.advantage("of_rollout", scope="rollout")
async def of_rollout(trace):
    return 2 * trace.reward


@rlkit.advantage("of_batch", scope="batch")
def of_batch(groups, *, flat: bool = False):
    nested = [[2 * trace.reward for trace in group] for group in groups]
    return [value for part in nested for value in part] if flat else nested


@rlkit.advantage("imitate", scope="rollout", loss="ce")
def imitate(trace):
    return 1.0


@rlkit.advantage("canned")
def canned(group):
    return RETURNED["advantage"]


@rlkit.weighter("by_position")
def by_position(trace):
    return [np.arange(len(branch.tokens)) for branch in trace.branches]


@rlkit.shaper("plus")
def plus(group, *, amount: float = 1):
    return [trace.reward + amount for trace in group]


@rlkit.shaper("doubled")
def doubled(group):
    return [2 * trace.reward for trace in group]


@rlkit.filter("forgetful")
def forgetful(group):
    pass


@rlkit.loss("averaged")
def averaged(tokens):
    return tokens.logprobs.mean()


def advantages(groups, *overrides):
    credits = build.credits(groups, *overrides)
    return [credit.advantages.tolist() for (credit,) in credits.values()]


@pytest.mark.parametrize("slot", ["of_rollout", "of_batch", "{of_batch:{flat:true}}"])
def test_every_scope_gives_each_sampled_token_its_traces_advantage(slot):
    groups = [[build.trace(1), build.trace(2)], [build.trace(3, response=[7])]]
    assert advantages(groups, f"algorithm.advantage={slot}") == [[0, 0, 2, 2], [0, 0, 4, 4], [0, 0, 6]]


def test_weighters_multiply_in_turn():
    overrides = ["algorithm.advantage=of_rollout", "algorithm.weighters=by_position"]
    assert advantages([[build.trace(1)]], *overrides) == [[0, 0, 4, 6]]


@pytest.mark.parametrize(("order", "reward"), [("[plus,doubled]", 4), ("[doubled,plus]", 3)])
def test_shapers_apply_in_the_order_given(order, reward):
    trace = build.trace(1)
    assert (
        wait(build.algorithm(f"algorithm.shapers={order}").shape_and_filter([trace], build.context()))
        == "dynamic_sampling"
    )
    assert trace.reward == reward


def test_a_cross_entropy_estimator_trains_no_rl_term():
    overrides = ["algorithm.advantage=imitate", "trainer.minibatches=1"]
    (update,) = build.updates(None, [[build.trace(), build.trace(response=[7])]], *overrides)
    loss, _ = build.algorithm().objective(torch.tensor([-1.0, -2, -6]), torch.zeros(3), update)
    assert loss.item() == pytest.approx(3)


def test_the_rl_and_cross_entropy_terms_are_normalised_apart():
    RETURNED["advantage"] = [[rlkit.Credit([9, 9, 9, 3, 5], [0, 0, 0, 1, 1], ce_weights=[0, 0.1, 0, 0, 0])]]
    (update,) = build.updates(None, [[build.trace(prompt=[4, 5, 6])]], "algorithm.advantage=canned")
    assert update.samples[0].targets.tolist() == [1, 3, 4]
    loss, _ = build.algorithm().objective(torch.tensor([-2.0, -1, -1]), torch.zeros(3), update)
    assert loss.item() == pytest.approx(0.1 * 2 - (3 + 5) / 2)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "one entry for each trace"),
        ([1.0, 2.0], "one entry for each trace"),
        ([float("nan")], "one finite number"),
        (["1"], "one finite number"),
        ([[rlkit.Credit([1, 1], [1, 1])]], "for each token of the branch"),
        ([[rlkit.Credit([1, 1, 1, 1], [0, 1, 1, 1])]], "not sampled"),
        ([[rlkit.Credit([0] * 4, [0] * 4, [1, 0, 0, 0])]], "first token"),
    ],
)
def test_a_bad_return_names_the_estimator(returned, message):
    RETURNED["advantage"] = returned
    with pytest.raises(rlkit.ConfigError, match=f"'canned'.*{message}"):
        advantages([[build.trace()]], "algorithm.advantage=canned")


def test_a_filter_that_returns_nothing_is_not_taken_for_a_no():
    with pytest.raises(rlkit.ConfigError, match="'forgetful' must return True or False"):
        wait(build.algorithm("algorithm.filters=forgetful").shape_and_filter([build.trace()], build.context()))


def test_a_loss_that_averages_is_refused():
    update = build.updates(None, [[build.trace(0), build.trace(1)]])[0]
    with pytest.raises(rlkit.ConfigError, match=r"'averaged'.*one value for each token"):
        build.algorithm("algorithm.loss=averaged").objective(torch.zeros(2), torch.zeros(2), update)


def test_each_epoch_covers_every_trace_once_and_each_update_is_normalised_by_itself():
    groups = [[build.trace(r, prompt=[p], response=[7] * (p + r)) for r in (0, 1)] for p in (1, 2, 3, 4)]
    updates = build.updates(None, groups, "trainer.minibatches=2", "trainer.epochs=2")
    prompts = [[int(sample.tokens[0]) for sample in update.samples] for update in updates]
    assert prompts[:2] == [[1, 1, 2, 2], [3, 3, 4, 4]]
    assert sorted(prompts[2] + prompts[3]) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert [sum(sample.rl_weights.sum() for sample in update.samples) for update in updates] == pytest.approx([1] * 4)
    assert [update.samples[0].old_logprobs is None for update in updates] == [True, False, False, False]


def test_clipped_tokens_are_counted_on_each_side():
    group = [build.trace(1, response=[7, 7, 7]), build.trace(0, response=[7, 7, 7])]
    update = build.updates(None, [group], "trainer.minibatches=1", "trainer.epochs=2")[1]
    ratios = torch.tensor([1.3, 1.25, 0.5, 0.5, 0.7, 1.5])
    _, totals = build.algorithm().objective(ratios.log(), torch.zeros(6), update)
    assert totals.counts == {"clip/high_fraction": 1, "clip/low_fraction": 2, "clip/dual_fraction": 0}
    assert totals.tokens == 6
