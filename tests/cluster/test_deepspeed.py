from dataclasses import replace

import numpy as np
import pytest
import torch

from rlkit.core.protocols import BatchLimits
from rlkit.model.packing import packed_batches
from tests.cluster.ranks import STAGES, checker, masters, on_ranks, optimizer_state
from tests.support import branching, build, gradients, naive, runs, supervised
from tests.support.build import wait
from tests.support.models import tiny

pytestmark = pytest.mark.cluster


@STAGES
@pytest.mark.parametrize(("ranks", "model"), [("one_rank", "qwen"), ("two_ranks", "llama"), ("two_ranks", "qwen")])
def test_the_gradient_is_the_naive_one_as_the_number_of_micro_batches_changes(request, ranks, model, stage):
    cluster = request.getfixturevalue(ranks)
    check = checker(cluster, request.getfixturevalue(model), stage, with_reference=model == "qwen")
    for seed, (aggregator, budget) in enumerate(zip(gradients.AGGREGATORS, (60, 4096, 1, 280), strict=True)):
        wait(cluster.resize(BatchLimits(64, budget)))
        check.check(aggregator, seed=seed)


@pytest.mark.parametrize(
    ("recipe", "stage"), [*((recipe, 3) for recipe in gradients.RECIPES), ("ppo", 0), ("ppo", 1), ("ppo", 2)]
)
def test_every_presets_gradient_on_two_ranks_is_the_embedded_one(two_ranks, llama, moved_llama, recipe, stage):
    def moments(model):
        return on_ranks(two_ranks, lambda actor: optimizer_state(actor, "exp_avg", model))[0]

    wait(two_ranks.load(gradients.recipe_spec(llama, recipe, 280), stage))
    found = gradients.recipe_moments(two_ranks, llama, recipe, moved_llama, moments)
    for model, expected in gradients.embedded_moments(llama, recipe, moved_llama).items():
        naive.assert_same_gradient(found[model], expected, 1e-4)


@pytest.mark.parametrize("preset", branching.PRESETS)
def test_the_gradient_on_traces_that_branch_is_the_naive_one(two_ranks, toy, preset):
    objective = build.algorithm(f"algorithm={preset}").objective
    branching.assert_naive(checker(two_ranks, toy, 3, objective=objective, micro_batch_tokens=90), toy, preset)


@pytest.mark.parametrize(("layout", "stage"), [("chat", 2), ("completion", 3), ("pairs", 2), ("pairs", 3)])
def test_sft_and_dpo_on_two_ranks_are_trls_for_any_micro_batch_size(two_ranks, llama, tmp_path, layout, stage):
    def move(actor):
        learner = actor.learners.policy
        for name, value in weights.items():
            learner.engine.write(learner.policy.model.get_parameter(name), "weight", value)

    rows, weights = (
        runs.write_lines(tmp_path / "rows.jsonl", supervised.ROWS[layout]),
        supervised.moved(tiny.load(llama)),
    )
    plan = supervised.planned(supervised.job(layout, llama, rows))
    wait(two_ranks.load(build.spec(llama, objective=plan.algorithm.objective, with_reference=True), stage))
    on_ranks(two_ranks, move)
    check = gradients.GradientCheck(
        two_ranks, lambda: on_ranks(two_ranks, lambda actor: optimizer_state(actor, "exp_avg"))[0], llama
    )
    for budget in (1, 90, 4096):
        wait(two_ranks.resize(BatchLimits(64, budget)))
        supervised.assert_equals_trl(check, plan, layout, llama)


def test_stage_3_really_shards(two_ranks, llama):
    wait(two_ranks.load(build.spec(llama), 3))
    assert on_ranks(two_ranks, lambda actor: actor.learners.policy.policy.head.weight.numel()) == [0, 0]


class Lopsided:
    """Gives the second rank what `second` picks, and the first rank the rest."""

    def __init__(self, cluster, second):
        self.cluster, self.second = cluster, second

    async def update(self, update):
        import ray

        theirs = self.second(update.samples)
        shares = [sample for sample in update.samples if sample not in theirs], theirs
        assert len(packed_batches([sample.inputs for sample in shares[0]], 60)) >= 3
        calls = [
            a.run.remote("update", BatchLimits(64, 60), replace(update, samples=s), [])
            for a, s in zip(self.cluster.learners, shares, strict=True)
        ]
        first, second = ray.get(calls, timeout=120)
        assert first.grad_norm == second.grad_norm
        return replace(first, totals=first.totals + second.totals)


@STAGES
def test_ranks_with_unequal_work_do_not_wait_for_ever(two_ranks, llama, stage):
    check = checker(two_ranks, llama, stage, micro_batch_tokens=60)
    for second in (lambda samples: samples[:1], lambda _: [], lambda _: [build.sample([5, 6, 7])]):
        check.cluster = Lopsided(two_ranks, second)  # one micro-batch, then none, then only masked tokens
        check.check("token_mean")


@STAGES
def test_scoring_fewer_samples_than_ranks(two_ranks, llama, stage):
    wait(two_ranks.load(build.spec(llama), stage))
    (found,) = wait(two_ranks.score("policy", [build.sample([5, 6, 7])]))
    assert found == pytest.approx(naive.logprobs(tiny.load(llama), [naive.Row([5], [6, 7])])[0].tolist(), abs=1e-5)


@STAGES
def test_the_norm_is_reported_before_clipping_and_the_clipped_gradient_is_applied(two_ranks, llama, stage):
    check = checker(two_ranks, llama, stage, max_grad_norm=0.01)
    outcome, applied = check.apply(gradients.off_policy_update(two_ranks, gradients.hard_batch(check.model)[0]))
    assert outcome.grad_norm > 0.1
    assert naive.norm(applied) == pytest.approx(0.01, rel=1e-3)


@STAGES
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_non_finite_step_changes_no_weight_and_the_next_at_1e_6_moves_them(two_ranks, llama, stage, precision):
    check = checker(two_ranks, llama, stage, precision=precision, weight_decay=0.1, max_grad_norm=1000.0)
    groups, rows = gradients.hard_batch(check.model)
    before, poisoned = masters(two_ranks), gradients.off_policy_update(two_ranks, groups)
    poisoned.samples[0].advantages[0] = np.inf  # on one rank only
    assert not np.isfinite(wait(two_ranks.update(replace(poisoned, lr=1.0))).grad_norm)
    assert torch.equal(masters(two_ranks), before)

    _, found = check.apply(replace(gradients.off_policy_update(two_ranks, groups), lr=1e-6))
    expected = naive.gradient(
        check.model, naive.loss(check.model, rows, "token_mean", temperature=gradients.TEMPERATURE)
    )
    error = naive.norm({name: found[name] - grad for name, grad in expected.items()}) / naive.norm(expected)
    assert error < (1e-4 if precision == "fp32" else 0.3)
    assert (masters(two_ranks) != before).float().mean() > 0.99
    rotary = on_ranks(two_ranks, lambda actor: actor.learners.policy.policy.model.model.rotary_emb.inv_freq)[0]
    assert torch.equal(rotary, check.model.model.rotary_emb.inv_freq)
