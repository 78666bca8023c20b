from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.core.errors import RunError
from rlkit.core.probes import needed_probes
from rlkit.core.protocols import BatchLimits, Request, Sample, Sampling
from rlkit.grounding import recorder
from tests.model.train.test_learner import checker
from tests.support import build, gradients
from tests.support.build import wait
from tests.support.models import sight, tiny


@pytest.fixture(scope="module", params=sight.TOWERS)
def folder(request, tmp_path_factory):
    """With more layers than grounding reads."""
    return sight.make_model(tmp_path_factory.mktemp(request.param), request.param, layers=7)


def tower_of(cluster):
    model = cluster.learners.policy.policy.model.model
    return model.visual if hasattr(model, "visual") else model.vision_model


def encodings(cluster):
    calls = []
    tower_of(cluster).register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.slow
def test_logprobs_and_gradients_are_those_of_a_plain_forward_pass(folder):
    check = checker(folder)
    assert check.cluster.notes == []
    sight.assert_samples_as(check.cluster, folder)
    for budget in (4096, 1):
        check.cluster.learners.resize(BatchLimits(64, budget))
        sight.assert_naive_gradient(check, folder)


def test_the_attention_figures_are_those_of_output_attentions(folder, monkeypatch):
    monkeypatch.setattr(recorder, "CHUNK_SCORES", 300)
    cluster, model = EmbeddedCluster(sight.spec(folder), "cpu"), tiny.load(folder)
    model.set_attn_implementation("eager")
    branches = [trace.branches[0] for group in sight.groups(folder, sight.TASKS[:3]) for trace in group[:2]]
    scored = wait(
        cluster.score("policy", [Sample.of(branch) for branch in branches], *needed_probes(["image_attention"]))
    )
    for branch, found in zip(branches, scored, strict=True):
        pictures, size = [placed.image for placed in branch.images], int((~branch.mask).sum())
        maps = sight.forward(model, folder, branch.tokens, pictures, output_attentions=True).attentions
        on_prompt = torch.cat(maps[1:]).mean((0, 1))[size - 1 : -1, :size].detach().numpy()
        is_image = branch.tokens[:size] == model.config.image_token_id
        assert len(maps) == 7 and is_image.any()
        assert found[:, 2] == pytest.approx(on_prompt[:, ~is_image].mean(1), rel=1e-3)
        assert found[:, 3] == pytest.approx(on_prompt[:, is_image].mean(1), rel=1e-3)
        assert found[:, 0] == pytest.approx(sight.logprobs(model, folder, branch).tolist(), abs=1e-4)


def test_a_later_turn_goes_on_from_the_first_with_the_right_image_and_positions(folder):
    cluster, prompts = EmbeddedCluster(sight.spec(folder), "cpu"), sight.prompts(folder)[:2]
    ((first,),) = wait(
        cluster.generate([Request(prompts[0].tokens, [0], None, 1, 0, prompts[0].images)], Sampling(3, 1.0))
    )
    calls = encodings(cluster)
    longer = [replace(prompt, tokens=np.r_[prompt.tokens, first.tokens, 9, 10].astype(np.int32)) for prompt in prompts]
    groups = wait(cluster.generate([Request(p.tokens, [0], None, 1, 0, p.images) for p in longer], Sampling(3, 1.0)))
    assert len(calls) == 1
    for prompt, (reply,) in zip(longer, groups, strict=True):
        expected = sight.logprobs(tiny.load(folder), folder, sight.trace(prompt, reply.tokens).branches[0])
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("size", [(40, 24), (20, 50), (64, 64), (33, 500), (5, 3)])
@pytest.mark.parametrize("splitting", [True, False])
def test_a_prompts_tokens_are_the_processors(seer, size, splitting):
    from rlkit.data.templating.rendering import Renderer
    from rlkit.model.pretrained import Pretrained

    model = Pretrained(str(seer), processor_kwargs={"do_image_splitting": splitting})
    picture = sight.noise(0, *size)
    prompt = Renderer(model.tokenizer, {}, expander=model.processor).prompt(sight.task("a<image>b", picture))
    expected = transformers.AutoProcessor.from_pretrained(seer)(
        text="<s>u:a<image>b</s>a:", images=[picture], do_image_splitting=splitting, add_special_tokens=False
    )
    assert prompt.tokens.tolist() == list(expected["input_ids"][0])


@pytest.mark.parametrize(("frozen", "again"), [(False, 2), (True, 0)])
def test_a_image_is_encoded_once_for_its_group_and_by_a_frozen_tower_once_in_all(seer, frozen, again):
    cluster = EmbeddedCluster(sight.spec(seer, freeze_vision=frozen), "cpu")
    calls, tasks = encodings(cluster), sight.TASKS[:2]
    requests = [Request(prompt.tokens, list(range(8)), images=prompt.images) for prompt in sight.prompts(seer, tasks)]
    wait(cluster.generate(requests, Sampling(5, 1.0)))
    assert len(calls) == 2
    wait(cluster.update(*build.updates(cluster, sight.groups(seer, tasks), "trainer.minibatches=1")))
    assert len(calls) == 2 + again


def test_with_a_frozen_tower_the_gradient_is_the_naive_one(seer):
    check = checker(seer, freeze_vision=True)
    check.model.model.vision_model.requires_grad_(False)
    check.model.model.connector.requires_grad_(False)
    sight.assert_naive_gradient(check, seer)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_lora_adapts_the_language_model_alone_and_has_the_naive_gradient(tmp_path, family):
    import peft

    check = checker(sight.make_model(tmp_path, family), lora=gradients.LORA)
    adapters = gradients.move_adapters(check.cluster.learners.policy)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=r".*(text|language)_model\..*_proj")
    peft.inject_adapter_in_model(config, check.model)
    assert not check.model.load_state_dict(adapters, strict=False).unexpected_keys
    check.moments = {name: torch.zeros_like(adapter) for name, adapter in adapters.items()}
    sight.assert_naive_gradient(check, tmp_path)


def test_a_sampled_placeholder_is_a_plain_token_to_sampler_and_learner(folder):
    cluster = EmbeddedCluster(sight.spec(folder), "cpu")
    model, prompt = cluster.sampler.policy.model, sight.prompts(folder)[0]
    model.lm_head.weight.data[model.config.image_token_id] = 0
    model.lm_head.weight.data *= 0.01
    model.lm_head.bias = cluster.sampler.policy.head.bias = torch.nn.Parameter(torch.zeros(len(model.lm_head.weight)))
    model.lm_head.bias.data[model.config.image_token_id] = 6
    (group,) = wait(cluster.generate([Request(prompt.tokens, [0, 1], images=prompt.images)], Sampling(8, 1.0)))
    samples = [Sample.of(sight.trace(prompt, each.tokens).branches[0]) for each in group]
    for each, scored in zip(group, wait(cluster.score("policy", samples)), strict=True):
        assert model.config.image_token_id in each.tokens[:-1]
        assert scored == pytest.approx(each.logprobs, abs=1e-5)


def test_placeholders_that_the_tower_does_not_fill_are_refused(seer):
    cluster = EmbeddedCluster(sight.spec(seer, processor_kwargs={"do_image_splitting": False}), "cpu")
    with pytest.raises(RunError, match="12 placeholders for images, but a model makes 4"):
        sight.assert_samples_as(cluster, seer)


@pytest.mark.parametrize("frozen_first", [True, False])
def test_a_checkpoint_keeps_the_tower_when_freezing_changes(seer, tmp_path, frozen_first):
    first, second = (
        EmbeddedCluster(sight.spec(seer, freeze_vision=on), "cpu") for on in (frozen_first, not frozen_first)
    )
    wait(first.update(*build.updates(first, sight.groups(seer), "trainer.minibatches=1", "trainer.lr=0.01")))
    wait(first.save(tmp_path))
    wait(second.restore(tmp_path))
    sight.assert_samples_as(second, seer, tmp_path)
    assert sight.assert_samples_as(second, seer, tmp_path) == sight.assert_samples_as(first, seer, tmp_path)
