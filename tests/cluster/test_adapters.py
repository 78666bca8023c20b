"""LoRA in bf16, where vLLM is sent the adapter itself."""

import asyncio
import shutil

import pytest
from safetensors.torch import load_file, save_file

from rlkit.core.errors import ConfigError, RunError
from rlkit.core.protocols import Sampling
from tests.cluster.conftest import started
from tests.cluster.ranks import on_ranks
from tests.support import build, naive
from tests.support.build import wait
from tests.support.models import faint

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return faint.make_model(tmp_path_factory.mktemp("faint"))


@pytest.fixture(scope="module")
def cluster(private_ray, folder):
    spec = build.spec(folder, precision="bf16", lora=faint.LORA)
    with started(folder, 2, spec=spec, colocated=True, tensor_parallel=2) as cluster:
        yield cluster


def sync_weights(cluster, sign):
    on_ranks(cluster, lambda actor: faint.set_adapter(actor.learners.policy, sign))
    wait(cluster.sync_weights())


def test_the_engine_samples_with_each_new_adapter_although_merging_would_round_it_away(cluster, folder):
    faint.assert_is_adapted(cluster, folder, 0)
    for sign in (1, -1):
        sync_weights(cluster, sign)
        faint.assert_is_adapted(cluster, folder, sign)
    assert len(list(cluster.scratch.glob("*/adapter"))) == 1


def test_the_adapter_outlives_the_engines_sleep(cluster, folder):
    sync_weights(cluster, 1)
    wait(cluster.score("policy", [build.sample([5, 6, 7])]))
    assert cluster.pool.asleep
    faint.assert_is_adapted(cluster, folder, 1)


def test_a_paused_generation_goes_on_with_the_new_adapter(cluster, folder):
    sync_weights(cluster, 1)
    on_ranks(cluster, lambda actor: faint.set_adapter(actor.learners.policy, -1))

    async def across():
        running = asyncio.create_task(cluster.generate([build.request([5, 6], range(8))], Sampling(250, 1.0)))
        await asyncio.sleep(0.3)
        await cluster.sync_weights()
        assert not running.done()
        return await running

    (group,) = wait(across())
    longest = max(group, key=lambda completion: len(completion.tokens))
    row = naive.Row([5, 6], longest.tokens.tolist())
    old, new = (
        abs(longest.logprobs - naive.logprobs(faint.adapted(folder, s), [row])[0].detach().numpy()) for s in (1, -1)
    )
    assert old[0] < 0.05 < new[0] and new[-20:].mean() < 0.02 and old[-20:].mean() > 0.15


def test_an_adapter_with_a_layer_that_vllm_would_pass_over_is_refused(cluster, tmp_path):
    adapter = shutil.copytree(next(cluster.scratch.glob("*/adapter")), tmp_path / "adapter")
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name.replace("layers.1", "blocks.1"): tensor.clone() for name, tensor in tensors.items()}, file)
    with pytest.raises(ConfigError, match=r"cannot apply the adapter: .*blocks\.1.*model\.dtype=fp32"):
        wait(cluster.pool.engines[0].call("replace_adapter", adapter))


def test_an_engine_that_is_started_again_gets_the_adapter_unless_its_base_has_changed(cluster, folder, llama):
    sync_weights(cluster, -1)
    cluster.pool.engines[0].lose(None)
    faint.assert_is_adapted(cluster, folder, -1)

    cluster.pool.engines[0].lose(None)
    shutil.copy(llama / "model.safetensors", folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(RunError, match=r"cannot be started again: the weights in .* have changed"):
        wait(cluster.generate([build.request([5], [0])], Sampling(1, 1.0)))
