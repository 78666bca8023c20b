import pytest
import torch

from rlkit import RunError
from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.core.protocols import Sampling
from tests.support import build, tiny
from tests.support.build import wait
from tests.support.sampler_contract import SamplerContract


class TestEmbeddedSampler(SamplerContract):
    @pytest.fixture(scope="class", params=["tied", "untied", "padded"])
    @classmethod
    def folder(cls, request, llama, qwen, tmp_path_factory):
        if request.param == "padded":
            return tiny.make_model(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=32)
        return llama if request.param == "tied" else qwen

    @pytest.fixture
    def cluster(self, folder, monkeypatch):
        monkeypatch.setattr("rlkit.model.cache.GROWTH_TOKENS", 7)
        return EmbeddedCluster(build.spec(folder, max_sequences=16, micro_batch_tokens=64), "cpu")


@pytest.mark.gpu
class TestSamplerOnAnAccelerator(SamplerContract):
    @pytest.fixture
    def folder(self, qwen):
        return qwen

    @pytest.fixture
    def cluster(self, folder):
        return EmbeddedCluster(build.spec(folder), torch.accelerator.current_accelerator().type)


def test_a_prompt_is_prefilled_once_and_a_finished_row_costs_nothing(toy):
    cluster, fed = EmbeddedCluster(build.spec(toy), "cpu"), []
    embeddings = cluster.learners.policy.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, args, __: fed.append(args[0].numel()))
    requests = [build.request([5] * 30 + [6, 7], range(8)), build.request([5] * 30 + [8], range(8, 13))]
    lengths = [len(each.tokens) for group in wait(cluster.generate(requests, Sampling(20, 1.0))) for each in group]
    assert len(lengths) == 13 and len(set(lengths)) > 3
    assert fed[0] == 30 + 2 + 1
    assert sum(fed[1:]) == sum(length - 1 for length in lengths)


def test_a_diverged_model_is_named(toy):
    cluster = EmbeddedCluster(build.spec(toy), "cpu")
    cluster.learners.policy.policy.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(RunError, match="logits are not finite"):
        wait(cluster.generate([build.request([5], [0])], Sampling(4, 1.0)))
