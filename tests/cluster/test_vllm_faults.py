"""Engines that fail. These tests end the shared engines, so they come after all that need them."""

import asyncio
import os
from dataclasses import replace

import psutil
import pytest

import rlkit
from rlkit.cluster.restarts import Restarts
from rlkit.cluster.vllm.actor import VllmActor
from rlkit.core.protocols import Sampling
from tests.cluster.ranks import inside
from tests.support import build, faults, gradients, naive, runs
from tests.support.build import wait
from tests.support.models import tiny

pytestmark = pytest.mark.cluster


def test_an_engine_that_cannot_wake_up_is_named_and_counts_as_lost(one_rank, qwen, monkeypatch):
    def break_wake_up(actor):
        async def wake_up(**_):
            raise Exception("Call to wake_up method failed: CUDA Error: out of memory")  # as vLLM's client does

        actor.engine.wake_up, actor.asleep = wake_up, True

    wait(one_rank.load(build.spec(qwen), 3))
    wait(one_rank.pool.ready())
    monkeypatch.setattr(one_rank.pool, "restarts", Restarts(0, print))
    inside(one_rank.pool.engines[0].actor, break_wake_up)
    wait(one_rank.sync_weights())
    with pytest.raises(
        rlkit.RunError, match=r"The vLLM engine could not wake up.*out of memory.*restarts .* are spent"
    ):
        wait(one_rank.generate([build.request([5, 6, 7], [0])], Sampling(4, 1.0)))
    one_rank.pool.engines[0].loss = None  # a later test that needs an engine gets a sound one


def test_an_engine_is_replaced_whether_it_dies_or_runs_out_of_memory(two_ranks, llama, tmp_path, monkeypatch):
    wait(two_ranks.load(build.spec(llama), 3))
    wait(
        two_ranks.update(replace(gradients.off_policy_update(None, gradients.hard_batch(tiny.load(llama))[0]), lr=0.02))
    )
    wait(two_ranks.sync_weights())
    monkeypatch.setattr(two_ranks.pool, "restarts", Restarts(1, (warnings := []).append))
    cluster, requests = faults.backing_off(two_ranks, warnings, 4), [build.request([5, 6, 7], range(8))]
    (expected,) = wait(cluster.generate(requests, Sampling(40, 1.0)))

    class CrampedActor(VllmActor):
        extension = "tests.cluster.failing_worker.Cramped"

    monkeypatch.setattr("rlkit.cluster.vllm.engine.VllmActor", CrampedActor)
    process = psutil.Process(inside(two_ranks.pool.engines[0].actor, lambda _: os.getpid()))
    family = process.children(recursive=True)

    async def killed_while_it_generates():
        asyncio.get_running_loop().call_later(0.05, process.kill)
        return await cluster.generate(requests, Sampling(40, 1.0))

    (found,) = wait(killed_while_it_generates())
    assert [each.tokens.tolist() for each in found] == [each.tokens.tolist() for each in expected]
    wait(cluster.save(tmp_path))
    (logprobs,) = naive.logprobs(tiny.load(tmp_path), [naive.Row([5, 6, 7], found[0].tokens.tolist())])
    assert found[0].logprobs == pytest.approx(logprobs.tolist(), abs=2e-4)
    assert f"The vLLM engine (process {process.pid}) died" in warnings[0] and "max_sequences=2" in warnings[1]
    assert family and runs.survivors(family) == []

    inside(two_ranks.pool.engines[0].actor, lambda _: [child.kill() for child in psutil.Process().children()] and None)
    with pytest.raises(rlkit.RunError, match=r"its core process ended.*restarts of cluster.max_restarts are spent"):
        wait(cluster.generate(requests, Sampling(4, 1.0)))
    two_ranks.pool.engines[0].loss = None  # the next test that needs an engine gets a sound one
