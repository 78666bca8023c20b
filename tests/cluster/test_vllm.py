import asyncio
import importlib
from dataclasses import replace

import numpy as np
import pytest

from rlkit.core.batching import cancel_all, others_turn
from rlkit.core.protocols import Sampling
from rlkit.model.train.shards import BUCKET_ELEMENTS
from tests.cluster.ranks import on_ranks
from tests.support import build, gradients, naive
from tests.support.build import wait
from tests.support.models import tiny
from tests.support.sampler_contract import SamplerContract

pytestmark = pytest.mark.cluster


class TestVllm(SamplerContract):
    @pytest.fixture(params=["llama", "qwen"])
    def folder(self, request):
        return request.getfixturevalue(request.param)

    @pytest.fixture
    def cluster(self, folder, llama, two_ranks, one_rank):
        cluster = two_ranks if folder == llama else one_rank
        wait(cluster.load(build.spec(folder), 3))
        wait(cluster.sync_weights())
        return cluster


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_weights_arrive_in_many_buckets_from_every_stage(two_ranks, llama, tmp_path, stage, request):
    def bucket_elements(count):
        on_ranks(
            two_ranks, lambda _: setattr(importlib.import_module("rlkit.model.train.shards"), "BUCKET_ELEMENTS", count)
        )

    wait(two_ranks.load(build.spec(llama), stage))
    request.addfinalizer(lambda: bucket_elements(BUCKET_ELEMENTS))
    bucket_elements(1)
    wait(two_ranks.sync_weights())
    SamplerContract().test_after_a_large_update_a_cached_prompt_is_sampled_with_the_new_weights(
        two_ranks, llama, tmp_path
    )


def test_an_engine_has_no_seed_of_its_own(two_ranks, llama):
    """A sample depends on its request's seed alone, so engines that get different requests cannot repeat each other."""
    request = build.request([5, 6], [11])
    ((first,), (second,)) = wait(two_ranks.generate([request, request], Sampling(12, 2.0)))
    ((later,), (other,)) = wait(two_ranks.generate([request, build.request([5, 6], [12])], Sampling(12, 2.0)))
    assert first.tokens.tolist() == second.tokens.tolist() == later.tokens.tolist() != other.tokens.tolist()


def test_a_generation_pauses_across_an_update_and_goes_on_with_the_new_weights(two_ranks, llama, tmp_path):
    wait(two_ranks.load(build.spec(llama), 3))
    wait(two_ranks.sync_weights())
    groups = gradients.hard_batch(tiny.load(llama))[0]
    wait(two_ranks.update(replace(gradients.off_policy_update(None, groups), lr=0.01)))
    wait(two_ranks.save(tmp_path, weights_only=True))

    async def across():
        running = asyncio.create_task(two_ranks.generate([build.request([5, 6], range(8))], Sampling(600, 0.2)))
        await asyncio.sleep(0.2)
        await two_ranks.sync_weights()
        assert not running.done()
        return await running

    (group,) = wait(across())
    longest = max(group, key=lambda completion: len(completion.tokens))
    row = naive.Row([5, 6], longest.tokens.tolist())
    old, new = (
        np.isclose(longest.logprobs, naive.logprobs(tiny.load(folder), [row], 0.2)[0].detach(), atol=2e-3)
        for folder in (llama, tmp_path)
    )
    change = int(np.argmin(old))
    assert change > 0 and not new[:change].all() and new[change:].all()


def test_a_cancelled_call_leaves_nothing_running_in_the_engine(two_ranks):
    (engine,), aborted = two_ranks.pool.engines, []

    async def unfinished():
        return await engine.call(
            "__ray_call__", lambda actor: actor.engine.output_processor.get_num_unfinished_requests()
        )

    async def cancelled():
        request = replace(build.request([5, 6], range(8)), on_abort=aborted.append)
        running = asyncio.create_task(two_ranks.generate([request], Sampling(600, 0.2)))
        while await unfinished() < 4:
            await asyncio.sleep(0.05)
        await cancel_all([running])
        return await unfinished()

    assert wait(cancelled()) == engine.load == 0 and aborted and max(aborted) < 600


def test_engines_finish_their_replies_before_they_sleep_and_start_no_others_meanwhile(two_ranks):
    def sampling():
        return asyncio.create_task(two_ranks.generate([build.request([5, 6], range(4))], Sampling(20, 1.0)))

    async def around_a_sleep():
        before = sampling()
        await others_turn()
        async with two_ranks.pool.sleeping():
            during = sampling()
            await asyncio.sleep(0.5)
            assert before.done() and not during.done() and two_ranks.pool.asleep
        return await before, await during

    (before,), (during,) = wait(around_a_sleep())
    assert [each.tokens.tolist() for each in before] == [each.tokens.tolist() for each in during]
