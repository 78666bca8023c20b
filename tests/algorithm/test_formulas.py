"""Each formula against an example worked by hand."""

import math

import numpy as np
import pytest
import torch

import rlkit
from rlkit.algorithm import advantages, aggregators, filters, losses, shapers
from rlkit.algorithm.objective import k3
from rlkit.algorithm.updates import learning_rate
from tests.support import build

CLIP = rlkit.ClipRange(0.2, 0.28)


def tokens(ratios, advantages):
    logprobs = torch.tensor(ratios, dtype=torch.float64).log().requires_grad_()
    zeros = torch.zeros_like(logprobs)
    return rlkit.LossInputs(logprobs, zeros, zeros, torch.tensor(advantages, dtype=torch.float64))


def test_grpo_standardises_with_bessels_correction():
    # mean 1/4, standard deviation sqrt((9 + 1 + 1 + 1) / 16 / 3) = 1/2
    assert advantages.grpo([build.trace(r) for r in (1, 0, 0, 0)]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@pytest.mark.parametrize("rewards", [[np.float32(0.7)] * 7, [0.1 + 0.2, 0.3], [0.7, float(np.float32(0.7))], [3.0]])
def test_rounding_residue_is_no_advantage(rewards):
    assert advantages.grpo([build.trace(r) for r in rewards], epsilon=0) == [0.0] * len(rewards)


def test_small_real_differences_are_an_advantage():
    assert advantages.grpo([build.trace(r) for r in (0, 1e-8)], epsilon=0) == pytest.approx([-(0.5**0.5), 0.5**0.5])


def test_ppo_clips_higher_above_than_below_and_only_where_it_helps():
    inputs = tokens([1.25, 1.5, 0.5, 0.5, 0.85, 1.5], [2, 2, 2, -2, -2, -2])
    loss = losses.ppo(inputs, CLIP)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.5, -2.56, -1.0, 1.6, 1.7, 3.0])
    assert inputs.logprobs.grad.tolist() == pytest.approx([-2.5, 0, -1.0, 0, 1.7, 3.0])


def test_dual_clip_bounds_the_loss_of_negative_advantages_only():
    assert losses.ppo(tokens([50, 5, 50], [-2, -2, 2]), CLIP, dual_clip=10).tolist() == pytest.approx([20, 10, -2.56])


def test_the_decoupled_clip_is_ppo():
    rng = np.random.default_rng(0)
    r, a = np.exp(rng.normal(size=200)), rng.normal(size=200)
    decoupled = -(np.minimum(r, 1.28) * np.maximum(a, 0) + np.maximum(r, 0.8) * np.minimum(a, 0))
    assert losses.ppo(tokens(r, a), CLIP).tolist() == pytest.approx(decoupled.tolist())


def test_a_log_ratio_of_200_leaves_loss_and_gradient_finite():
    logprobs = torch.tensor([200.0, -200.0] * 3, requires_grad=True)
    zeros = torch.zeros(6)
    inputs = rlkit.LossInputs(logprobs, zeros, zeros, torch.tensor([1.0, 1, -1, -1, 0, 0]))
    loss = (losses.ppo(inputs, CLIP) + k3(logprobs, zeros)).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


def test_k3():
    # p = 1/2 against 1/4: 1/2 + ln 2 - 1
    assert k3(torch.tensor(0.5).log(), torch.tensor(0.25).log()).item() == pytest.approx(math.log(2) - 0.5)


def test_aggregators():
    counts = np.array([1, 4])
    assert aggregators.token_mean(counts).tolist() == [1 / 5, 1 / 5]
    assert aggregators.sequence_mean(counts).tolist() == [1 / 2, 1 / 8]
    assert aggregators.constant(counts, build.context()).tolist() == [1 / 600, 1 / 600]
    assert aggregators.sequence_sum(counts).tolist() == [1 / 2, 1 / 2]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, [1, 1, 1 - 1 / 75, 1 / 3, 0]),  # the cache is 300 // 4
        ({"cache": 100, "factor": 2}, [1, 0.5, 0.48, -0.5, -1]),
        ({"cache": 0}, [1, 1, 1, 1, 1]),
    ],
)
def test_soft_overlong_counts_sampled_tokens(parameters, expected):
    group = [build.trace(1, prompt=[5] * 50, response=[7] * length) for length in (10, 225, 226, 275, 300)]
    assert shapers.soft_overlong(group, build.context(), **parameters) == pytest.approx(expected)


def test_dynamic_sampling_reads_correctness_and_not_the_shaped_reward():
    assert not filters.dynamic_sampling([build.trace(-1, correct=0), build.trace(-0.2, correct=0)])
    assert not filters.dynamic_sampling([build.trace(1, correct=1), build.trace(0.5, correct=1)])
    assert filters.dynamic_sampling([build.trace(0, correct=1), build.trace(0, correct=0)])


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_learning_rate(schedule, after_warmup):
    overrides = ["trainer.steps=6", "trainer.warmup_steps=2", "trainer.lr=1", f"trainer.lr_schedule={schedule}"]
    trainer = build.settings(*overrides).trainer
    assert [learning_rate(trainer, step, 6) for step in range(1, 9)] == pytest.approx(
        [0.5, 1, *after_warmup, after_warmup[-1], after_warmup[-1]], abs=1e-6
    )
