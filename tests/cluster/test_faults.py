"""Checkpoints that cross back ends, a lack of memory on one rank, and a rank that stalls."""

import asyncio
import os
import time
from dataclasses import replace

import psutil
import pytest
import torch

from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.core.errors import WorkerLost
from tests.cluster.conftest import started
from tests.cluster.ranks import STAGES, checker, inside, masters, on_ranks
from tests.support import build, faults, gradients, runs
from tests.support.build import wait
from tests.support.models import tiny

pytestmark = pytest.mark.cluster
EVEN = {"lengths": ((20, 25, 30, 17, 22, 24), (23, 23, 20, 19, 21, 22), (25, 21, 22, 23))}


def fixed_updates(folder):
    batches = (gradients.hard_batch(tiny.load(folder), seed)[0] for seed in range(3))
    return [replace(gradients.off_policy_update(None, groups), lr=1e-3) for groups in batches]


def weights(cluster, folder):
    folder.mkdir()
    wait(cluster.save(folder, weights_only=True))
    return torch.cat([parameter.detach().flatten() for parameter in tiny.load(folder).parameters()])


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Two ranks do not divide the size of its norms."""
    shape = {"hidden_size": 63, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": False}
    return tiny.make_model(tmp_path_factory.mktemp("odd"), **shape)


@pytest.mark.parametrize("to_ray", [False, True])
@pytest.mark.parametrize(("model", "stage"), [("llama", 3), ("odd", 3), ("odd", 2), ("llama", 1), ("llama", 0)])
def test_a_checkpoint_crosses_back_ends_and_the_next_update_is_the_same(
    request, two_ranks, tmp_path, model, stage, to_ray
):
    folder = request.getfixturevalue(model)
    spec, (*earlier, last) = build.spec(folder, weight_decay=0.1), fixed_updates(folder)
    wait(two_ranks.load(spec, stage))
    source, target = (EmbeddedCluster(spec, "cpu"), two_ranks)[:: 1 if to_ray else -1]
    for update in earlier:
        wait(source.update(update))
    wait(source.save(tmp_path))
    wait(target.restore(tmp_path))
    before = weights(source, tmp_path / "before")
    assert torch.equal(weights(target, tmp_path / "restored"), before)

    assert wait(target.update(last)).grad_norm == pytest.approx(wait(source.update(last)).grad_norm, rel=1e-5)
    found, expected = weights(target, tmp_path / "found"), weights(source, tmp_path / "expected")
    assert (found - expected).abs().max() < 1e-5 and (found - expected).norm() < 1e-4 * (expected - before).norm()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_critic_outlives_a_lack_of_memory_on_one_rank_and_is_saved(two_ranks, llama, moved_llama, tmp_path, stage):
    spec, sample = gradients.recipe_spec(llama, "ppo", 100), build.sample(range(20))
    wait(two_ranks.load(spec, stage))
    embedded, restored, warnings = EmbeddedCluster(spec, "cpu"), EmbeddedCluster(spec, "cpu"), []
    for cluster in embedded, two_ranks:
        wait(cluster.restore(moved_llama))
    groups = gradients.hard_batch(tiny.load(llama), **EVEN)[0]
    *_, first, second = build.updates(embedded, groups, "algorithm=ppo", "algorithm.critic.lr=1e-3")
    for cluster in embedded, faults.backing_off(two_ranks, warnings, 64, 100):
        wait(cluster.update(first))
        if cluster is not embedded:
            inside(two_ranks.learners[1], lambda a: faults.fail_once(a.learners.by_name["critic"].policy, "backward"))
        wait(cluster.update(second))
    wait(two_ranks.save(tmp_path))
    wait(restored.restore(tmp_path))
    (found,), (expected,) = (wait(cluster.score("critic", [sample])) for cluster in (restored, embedded))
    assert found == pytest.approx(expected, abs=1e-3) and len(warnings) == 1


@STAGES
def test_in_bf16_a_checkpoint_holds_the_fp32_masters_and_restores_exactly(two_ranks, llama, tmp_path, stage):
    spec, (first, second, _) = build.spec(llama, precision="bf16"), fixed_updates(llama)
    wait(two_ranks.load(spec, stage))
    wait(two_ranks.update(first))
    wait(two_ranks.save(tmp_path))
    assert on_ranks(
        two_ranks, lambda actor: actor.engines[0].read(actor.learners.policy.policy.head.weight, "step").item()
    ) == [
        1,
        1,
    ]
    wait(two_ranks.update(second))
    expected = masters(two_ranks)
    wait(two_ranks.load(spec, stage))
    wait(two_ranks.restore(tmp_path))
    wait(two_ranks.update(second))
    assert torch.equal(masters(two_ranks), expected)


@STAGES
@pytest.mark.parametrize(
    ("site", "ranks", "after"), [("forward", [1], 1), ("backward", [0], 1), ("backward", [0, 1], 0)]
)
def test_out_of_memory_on_any_rank_gives_the_undisturbed_gradient(two_ranks, llama, stage, site, ranks, after):
    check = checker(two_ranks, llama, stage)
    check.cluster = faults.backing_off(two_ranks, warnings := [], 64, 100)
    check.check("token_mean", **EVEN)  # Adam's moments from this one must outlive the failure
    for rank in ranks:
        inside(two_ranks.learners[rank], lambda actor: faults.fail_once(actor.learners.policy.policy, site, after))
    check.check("token_mean", seed=1, **EVEN)
    assert len(warnings) == 1 and two_ranks.limits.micro_batch_tokens <= 50


@STAGES
def test_out_of_memory_in_scoring_on_one_rank_keeps_the_trained_weights(two_ranks, llama, stage):
    wait(two_ranks.load(build.spec(llama), stage))
    cluster, samples = faults.backing_off(two_ranks, warnings := []), fixed_updates(llama)[0].samples
    wait(cluster.update(fixed_updates(llama)[0]))
    expected = wait(cluster.score("policy", samples))
    inside(two_ranks.learners[1], lambda actor: faults.fail_once(actor.learners.policy.policy, "forward"))
    for found, logprobs in zip(wait(cluster.score("policy", samples)), expected, strict=True):
        assert found == pytest.approx(logprobs, abs=1e-5)
    assert len(warnings) == 1


def test_a_stalled_rank_is_named_and_a_broadcast_does_not_wait_for_an_engine_that_has_died(
    private_ray, llama, monkeypatch
):
    import ray

    with started(llama, 2, deadline=3) as cluster:
        processes = [psutil.Process(pid) for pid in on_ranks(cluster, lambda _: os.getpid())]
        inside(cluster.learners[1], lambda actor: setattr(actor.engines[0], "forward", lambda _: time.sleep(600)))
        with pytest.raises(WorkerLost, match=rf"^Learner rank 1 \(process {processes[1].pid}\) stalled for 3 s"):
            wait(cluster.update(fixed_updates(llama)[0]))

        async def killed_while_the_learners_are_stuck(actor):
            asyncio.get_running_loop().call_later(0.5, ray.kill, actor)
            await cluster.sync_weights()

        monkeypatch.setattr("rlkit.cluster.ray.cluster.BROADCASTS", ("rlkit_file",))
        cluster.workers.deadline = 120
        with pytest.raises(WorkerLost, match="failed while weights were being broadcast"):
            wait(killed_while_the_learners_are_stuck(cluster.pool.engines[0].actor))
    assert runs.survivors(processes) == []
