import pytest
import torch

from rlkit import RunError
from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.core.protocols import Sampling
from tests.support import build, naive, tiny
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
        monkeypatch.setattr("rlkit.model.decoding.GROWTH_TOKENS", 7)
        return EmbeddedCluster(build.spec(folder, max_sequences=16, micro_batch_tokens=64), "cpu")


@pytest.mark.gpu
class TestSamplerOnAnAccelerator(SamplerContract):
    @pytest.fixture
    def folder(self, qwen):
        return qwen

    @pytest.fixture
    def cluster(self, folder):
        return EmbeddedCluster(build.spec(folder), torch.accelerator.current_accelerator().type)


def test_a_prompt_and_an_opening_that_replies_share_are_computed_once_and_a_finished_row_costs_nothing(toy):
    cluster, fed = EmbeddedCluster(build.spec(toy), "cpu"), []
    embeddings = cluster.learners.policy.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, args, __: fed.append(args[0].numel()))
    requests = [build.request([5] * 30 + [6, 7], range(8)), build.request([5] * 30 + [8], range(8, 13))]
    groups = wait(cluster.generate(requests, Sampling(20, 1.0)))
    replies = [(number, *each.tokens) for number, group in enumerate(groups) for each in group]
    openings = [reply[:size] for reply in replies for size in range(2, len(reply))]
    assert len(replies) == 13 and len(set(map(len, replies))) > 3
    assert fed[0] == 30 + 2 + 1
    assert sum(fed[1:]) == len(set(openings)) < len(openings)


def test_replies_that_part_late_and_end_apart_have_the_logprobs_of_a_plain_forward_pass(toy, monkeypatch):
    monkeypatch.setattr("rlkit.model.decoding.GROWTH_TOKENS", 3)
    cluster, prompts = EmbeddedCluster(build.spec(toy), "cpu"), [[5, 6, 7], [8], [9, 5]]
    groups = wait(cluster.generate([build.request(prompt, range(20)) for prompt in prompts], Sampling(24, 0.25)))
    for prompt, group in zip(prompts, groups, strict=True):
        rows = [naive.Row(prompt, each.tokens.tolist()) for each in group]
        for completion, expected in zip(group, naive.logprobs(tiny.load(toy), rows, 0.25), strict=True):
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    replies = {tuple(each.tokens) for group in groups for each in group}
    assert len({reply[:4] for reply in replies}) < len(replies) and len(set(map(len, replies))) > 1


def test_a_diverged_model_is_named(toy):
    cluster = EmbeddedCluster(build.spec(toy), "cpu")
    cluster.learners.policy.policy.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(RunError, match="logits are not finite"):
        wait(cluster.generate([build.request([5], [0])], Sampling(4, 1.0)))
