from dataclasses import replace

import pytest

from rlkit.core.errors import RunError
from rlkit.core.protocols import BatchLimits, Request, Sampling
from tests.cluster.ranks import checker
from tests.support import build
from tests.support.build import wait
from tests.support.models import sight

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(("family", "stage"), [("idefics3", 3), ("qwen3_vl", 3), ("qwen2_5_vl", 2)])
def test_ranks_of_which_only_one_has_images_have_the_naive_gradient(two_ranks, tmp_path, family, stage):
    check = checker(two_ranks, sight.make_model(tmp_path, family), stage)
    wait(two_ranks.resize(BatchLimits(64, 40)))
    sight.assert_naive_gradient(check, tmp_path, [sight.TASKS[2], sight.task("a long text " * 12)])
    sight.assert_naive_gradient(check, tmp_path)


def test_a_frozen_tower_is_saved_whole_from_its_shards(two_ranks, seer, tmp_path):
    from rlkit.cluster.embedded import EmbeddedCluster

    wait(two_ranks.load(sight.spec(seer, freeze_vision=True), 3))
    wait(two_ranks.update(*build.updates(None, sight.groups(seer), "trainer.minibatches=1", "trainer.lr=0")))
    wait(two_ranks.save(tmp_path))
    wait(two_ranks.restore(tmp_path))
    sight.assert_samples_as(EmbeddedCluster(sight.spec(seer), "cpu"), seer, tmp_path)


@pytest.fixture(scope="module")
def seeing(private_ray, seer):
    from tests.cluster.conftest import started

    with started(seer, 1, spec=sight.spec(seer)) as cluster:
        yield cluster


def test_vllm_samples_as_the_learner_sees_before_and_after_the_tower_is_trained(seeing, seer, tmp_path):
    before = sight.assert_samples_as(seeing, seer)
    wait(seeing.update(*build.updates(None, sight.groups(seer), "trainer.minibatches=1", "trainer.lr=0.02")))
    wait(seeing.sync_weights())
    wait(seeing.save(tmp_path, weights_only=True))
    assert sight.assert_samples_as(seeing, seer, tmp_path) != before


def test_a_placeholder_from_an_earlier_reply_stays_as_it_is_and_another_expansion_is_refused(seeing, seer):
    prompt = sight.prompts(seer)[0]
    (placed,) = prompt.images
    tokens = prompt.tokens.copy()
    tokens[-1] = tokens[placed.stop - 2]
    assert wait(seeing.generate([Request(tokens, [0], images=prompt.images)], Sampling(2, 1.0)))
    other = replace(placed, image=sight.task("", sight.noise(0, 64, 10)).images[0])
    with pytest.raises(RunError, match="not the learner's"):
        wait(seeing.generate([Request(prompt.tokens, [0], images=(other,))], Sampling(2, 1.0)))
