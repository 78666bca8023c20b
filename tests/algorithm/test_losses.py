"""Losses and the terms beside them, against examples worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import rlkit
from rlkit.algorithm import losses
from rlkit.algorithm.kl import KlControl, divergence
from rlkit.algorithm.objective import CriticObjective
from rlkit.core.protocols import Update
from tests.support import build

CLIP = rlkit.ClipRange(0.2, 0.28)


def logs(values):
    return torch.tensor(values, dtype=torch.float64).log()


def tokens(ratios, advantages, sequences=None):
    logprobs = logs(ratios).requires_grad_()
    zeros, numbers = torch.zeros_like(logprobs), torch.tensor(sequences or [0] * len(ratios))
    return rlkit.LossInputs(logprobs, zeros, zeros, torch.tensor(advantages, dtype=torch.float64), numbers)


def gradient(loss, inputs):
    return torch.autograd.grad(loss.sum(), inputs.logprobs)[0].tolist()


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


def test_gspo_clips_the_geometric_mean_of_each_sequence():
    inputs = tokens([2, 0.605, 4, 1, 0.25], [2, 2, 1, 1, -1], [0, 0, 1, 1, 2])  # 1.1, 2 and 0.25
    loss = losses.gspo(inputs, CLIP)
    assert loss.tolist() == pytest.approx([-2.2, -2.2, -1.28, -1.28, 0.8])
    assert gradient(loss, inputs) == pytest.approx([-2.2, -2.2, 0, 0, 0])
    assert inputs.counts == {"clip/low_fraction": 1, "clip/high_fraction": 2}


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    inputs = tokens([0.5, 1.1, 3], [1, -2, 1])
    loss = losses.cispo(inputs, CLIP)
    assert loss.tolist() == pytest.approx([0.8 * math.log(2), 2.2 * math.log(1.1), -1.28 * math.log(3)])
    assert gradient(loss, inputs) == pytest.approx([-0.8, 2.2, -1.28])
    assert inputs.counts == {"clip/low_fraction": 1, "clip/high_fraction": 1}


def test_sapo_gates_by_the_sign_of_the_advantage():
    # The sigmoid of ln 3 is 3/4, and its slope there 3/16.
    ratios = [1, 1, 1 + math.log(3), 1 + math.log(3) / 1.05]
    inputs = tokens(ratios, [1, -1, 2, -2])
    loss = losses.sapo(inputs)
    assert loss.tolist() == pytest.approx([-2, 2 / 1.05, -6, 6 / 1.05])
    assert gradient(loss, inputs) == pytest.approx([-1, 1, -1.5 * ratios[2], 1.5 * ratios[3]])


def test_dppo_masks_by_the_change_in_probability_from_the_samplers():
    inputs = tokens([0.8, 0.8, 0.2, 0.2, 0.1], [1, -1, -1, 1, 1])
    inputs = replace(inputs, sampler_logprobs=logs([0.4, 0.4, 0.8, 0.8, 0.01]))
    penalties = 1e-3 * np.log([2, 2, 4, 4, 10]) ** 2
    assert losses.dppo(inputs).tolist() == pytest.approx(penalties + np.array([0, 2, 0, -0.25, -10]))
    assert inputs.counts == {"clip/low_fraction": 1, "clip/high_fraction": 1}


def test_a_log_ratio_of_200_leaves_loss_and_gradient_finite():
    logprobs, zeros = torch.tensor([200.0, -200.0] * 3, requires_grad=True), torch.zeros(6)
    inputs = rlkit.LossInputs(logprobs, zeros, zeros, torch.tensor([1.0, 1, -1, -1, 0, 0]), zeros.long())
    loss = (losses.ppo(inputs, CLIP) + divergence("k3", logprobs, zeros)).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(("name", "value"), [("k1", 0.693147), ("k2", 0.240227), ("k3", 0.193147)])
def test_kl_estimators(name, value):
    # p = 1/2 against 1/4: ln 2, (ln 2)^2 / 2, and 1/2 + ln 2 - 1
    assert divergence(name, logs(0.5), logs(0.25)).item() == pytest.approx(value, abs=1e-6)


def objective(logprobs, *overrides, entropy=None, update=None, **fields):
    """The loss and totals of one sample, whose tokens have a weight of 1 and an advantage of 0 unless told."""
    blank = build.sample([5] * (len(logprobs) + 1))
    given = {name: np.array(values, dtype=np.float32) for name, values in fields.items()}
    sample = replace(blank, **{"sampled": ~blank.sampled, "rl_weights": blank.rl_weights + 1} | given)
    entropy = torch.zeros_like(logprobs) if entropy is None else entropy
    return build.algorithm(*overrides).objective(logprobs, entropy, Update([sample], 0, **update or {}))


@pytest.mark.parametrize(
    ("estimator", "by_ratio", "right"),
    [("k2", False, True), ("k3", True, True), ("k1", True, True), ("k3", False, False)],
)
def test_which_kl_terms_have_the_gradient_of_the_reverse_kl(estimator, by_ratio, right):
    logits, reference = torch.tensor([0.3, -1, 2], requires_grad=True), logs([0.5, 0.3, 0.2]).float()
    own = logits.log_softmax(0)
    (expected,) = torch.autograd.grad((own.exp() * (own - reference)).sum(), logits, retain_graph=True)
    overrides = [f"algorithm.kl.estimator={estimator}", f"algorithm.kl.by_ratio={by_ratio}"]
    fields = {"rl_weights": own.exp().tolist(), "old_logprobs": own.tolist(), "reference_logprobs": reference.tolist()}
    loss, _ = objective(own, *overrides, update={"kl_coef": 1}, **fields)
    assert torch.allclose(torch.autograd.grad(loss, logits)[0], expected, atol=1e-6) == right


def test_the_adaptive_coefficient_follows_the_clipped_error():
    overrides = ["algorithm.kl.coef=0.1", "algorithm.kl.target=0.02", "algorithm.kl.horizon=100"]
    control, found = KlControl(build.settings(*overrides).algorithm.kl), []
    for kl in (0.022, 1.0, 0.0):
        control.adapt(kl, 50)
        found.append(control.coef(0))
    assert found == pytest.approx([0.105, 0.105 * 1.1, 0.105 * 1.1 * 0.9])


def test_the_entropy_bonus_is_weighed_as_the_loss_is():
    entropy = torch.tensor([1.0, 3])
    loss, totals = objective(torch.zeros(2), entropy=entropy, update={"entropy_coef": 0.1}, rl_weights=[0.5, 0.25])
    assert (loss.item(), totals.entropy) == pytest.approx((-0.125, 4))


@pytest.mark.parametrize(
    ("correction", "level", "raw", "weights", "bounded"),
    [
        ("cap", "token", [0.25, 1.5, 3, 6], [0.25, 1.5, 2, 2], 2),
        ("band", "token", [0.25, 1.5, 3, 6], [0, 1.5, 3, 0], 2),
        ("cap", "sequence", [0.25, 6], [1.5, 1.5], 0),
        ("cap", "sequence", [1.5, 2], [2, 2], 2),
        ("band", "sequence", [1.5, 2], [3, 3], 0),
        ("band", "sequence", [0.6, 0.6], [0, 0], 2),
    ],
)
def test_the_mismatch_weight_multiplies_the_policy_term_alone(correction, level, raw, weights, bounded):
    logprobs, ones = torch.zeros(len(raw), requires_grad=True), np.ones(len(raw))
    overrides = [f"algorithm.mismatch.correction={correction}", f"algorithm.mismatch.level={level}"]
    fields = {"advantages": ones, "sampler_logprobs": -np.log(raw), "reference_logprobs": -ones}
    update = {"correct_mismatch": True, "kl_coef": 0.5}
    loss, totals = objective(logprobs, *overrides, "algorithm.kl.estimator=k2", update=update, **fields)
    assert torch.autograd.grad(loss, logprobs)[0].tolist() == pytest.approx(0.5 - np.array(weights), abs=1e-6)
    assert totals.counts["mismatch/weight_mean"] == pytest.approx(sum(weights))
    assert totals.counts["mismatch/bounded_fraction"] == bounded


@pytest.mark.parametrize(
    ("overrides", "exact", "corrects"),
    [
        ([], False, True),
        ([], True, False),
        (["algorithm=dppo"], False, False),
        (["algorithm.mismatch.correction=none"], False, False),
    ],
)
def test_the_mismatch_is_corrected_by_default_where_there_can_be_one(overrides, exact, corrects):
    assert build.algorithm(*overrides).corrects_mismatch(exact) == corrects


@pytest.mark.parametrize(
    ("clip", "errors", "slopes"), [(0.5, [0.3, 0.5, 2], [-0.3, 0, 2]), (None, [0.3, 0.1, 2], [-0.3, -0.1, 2])]
)
def test_the_value_loss_takes_the_worse_of_the_plain_and_the_clipped_error(clip, errors, slopes):
    values, ones = torch.tensor([0.7, 1.9, 3], requires_grad=True), np.ones(3)
    sample = replace(build.sample([5] * 4), rl_weights=ones, old_values=ones, value_targets=np.array([1, 2, 1]))
    loss, totals = CriticObjective(clip)(values, values, Update([sample], 0))
    assert loss.item() == pytest.approx(np.square(errors).sum() / 2)
    assert torch.autograd.grad(loss, values)[0].tolist() == pytest.approx(slopes)
    assert totals.counts == {"critic/clip_fraction": bool(clip)}
